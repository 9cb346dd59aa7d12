#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

enum { SPINS = 1 << 16, SPINS_PER_YIELD = 1 << 11 };  // about a millisecond, which outlasts sampling a token

typedef struct {
    Pool *pool;
    int number;
    pthread_t thread;
} Worker;

struct Pool {
    // The job. A thread reads it only after claiming a task, and it cannot change until that task is finished.
    Task *task;
    void *context;
    int count;
    atomic_int unclaimed, unfinished, sleepers;
    atomic_bool stopping;
    pthread_mutex_t mutex;
    pthread_cond_t woken;
    int started;
    Worker workers[];
};

static void relax(unsigned spins) {
    if (spins % SPINS_PER_YIELD == 0) sched_yield();  // there may be more threads than cores
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static void work(Pool *pool, int thread) {
    for (int left; (left = pool->unclaimed) > 0;) {
        if (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1)) continue;
        pool->task(pool->context, pool->count - left, thread);
        pool->unfinished--;
    }
}

static bool is_idle(Pool *pool) { return !pool->unclaimed && !pool->stopping; }

static void *serve(void *argument) {
    Worker *worker = argument;
    Pool *pool = worker->pool;
    while (!pool->stopping) {
        work(pool, worker->number);
        unsigned spins = 1;
        while (spins < SPINS && is_idle(pool)) relax(spins++);
        if (spins < SPINS) continue;
        pthread_mutex_lock(&pool->mutex);
        pool->sleepers++;
        if (is_idle(pool)) pthread_cond_wait(&pool->woken, &pool->mutex);
        pool->sleepers--;
        pthread_mutex_unlock(&pool->mutex);
    }
    return NULL;
}

static void wake(Pool *pool) {
    if (!pool->sleepers) return;
    pthread_mutex_lock(&pool->mutex);
    pthread_cond_broadcast(&pool->woken);
    pthread_mutex_unlock(&pool->mutex);
}

Pool *pool_new(int threads) {
    Pool *pool = calloc(1, sizeof(Pool) + threads * sizeof(Worker));
    if (!pool) return NULL;
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->woken, NULL);
    for (; pool->started < threads - 1; pool->started++) {
        Worker *worker = pool->workers + pool->started;
        *worker = (Worker){.pool = pool, .number = pool->started + 1};
        if (pthread_create(&worker->thread, NULL, serve, worker)) {
            pool_free(pool);
            return NULL;
        }
    }
    return pool;
}

void pool_free(Pool *pool) {
    if (!pool) return;
    pool->stopping = true;
    wake(pool);
    for (int i = 0; i < pool->started; i++) pthread_join(pool->workers[i].thread, NULL);
    pthread_cond_destroy(&pool->woken);
    pthread_mutex_destroy(&pool->mutex);
    free(pool);
}

void pool_run(Pool *pool, Task *task, void *context, int count) {
    if (count == 1) {
        task(context, 0, 0);
        return;
    }
    pool->task = task, pool->context = context, pool->count = count;
    pool->unfinished = count;
    pool->unclaimed = count;
    wake(pool);
    work(pool, 0);
    for (unsigned spins = 1; pool->unfinished; spins++) relax(spins);
}
