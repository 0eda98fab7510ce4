// A session whose client is a stock llama.cpp. That protocol runs one request at a time, so one thread reads
// each and has it done by the code that serves every other client. It has no store, no models and no peers.
#pragma once

// Serves the connections that arrive on `line`, until one that was given memory ends. Then so does the
// process.
_Noreturn void stock_session_run(int line);
