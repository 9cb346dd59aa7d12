// Threads that live as long as the engine. Between jobs they spin for a moment, and then sleep.
#pragma once

typedef struct Pool Pool;
typedef void Task(void *context, int task, int thread);

// The caller is thread 0. Returns NULL if the others cannot start.
Pool *pool_new(int threads);
void pool_free(Pool *pool);
// Returns when all `count` tasks are done. It waits for tasks and not for threads, so a late thread delays nothing.
void pool_run(Pool *pool, Task *task, void *context, int count);
