// How fast the machine reads memory that is in no cache: the limit on decoding.
#pragma once

typedef struct {
    double bytes_per_second;
    int streams; // per thread
    int prefetch_bytes;
} read_limit;

// The best of several read loops. Ends the program if it cannot allocate its buffer.
read_limit read_limit_measure(int threads);
