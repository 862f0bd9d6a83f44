/* A stand-in for the part of Arm's driver that generated firmware calls. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct ethosu_driver {
    uint64_t fast_memory;
    size_t fast_memory_size;
    void *semaphore;
    volatile enum { JOB_NONE, JOB_RUNNING, JOB_DONE } job;
    bool reserved;
};

int ethosu_init(struct ethosu_driver *, void *, const void *, size_t, uint32_t, uint32_t);
struct ethosu_driver *ethosu_reserve_driver(void);
void ethosu_release_driver(struct ethosu_driver *);
int ethosu_invoke_async(struct ethosu_driver *, const void *, int, uint64_t *, const size_t *, int, void *);
int ethosu_wait(struct ethosu_driver *, bool block);
void ethosu_irq_handler(struct ethosu_driver *);

/* Firmware defines these. */
void ethosu_flush_dcache(const uint64_t *, const size_t *, int);
void ethosu_invalidate_dcache(const uint64_t *, const size_t *, int);
unsigned int ethosu_config_select(uint64_t address, int index);
void ethosu_inference_begin(struct ethosu_driver *, void *);
void ethosu_inference_end(struct ethosu_driver *, void *);
void *ethosu_semaphore_create(void);
void ethosu_semaphore_destroy(void *);
int ethosu_semaphore_take(void *, uint64_t timeout);
int ethosu_semaphore_give(void *);

#ifdef __cplusplus
}
#endif
