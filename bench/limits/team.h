// Times one job on several threads at once.
#pragma once

enum { TEAM_MAX_THREADS = 1024 };

typedef void team_job(const void *context, int thread);

// The shortest of `trials` times for all threads to finish. Ends the program if a thread cannot start.
double team_best_seconds(int threads, int trials, team_job *job, const void *context);
