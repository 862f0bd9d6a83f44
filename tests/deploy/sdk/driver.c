/* A stand-in for Arm's driver and for the NPU, which QEMU does not model.
 *
 * A job's regions are copied to a part of the DDR that the host maps too, where qemu.py runs the
 * simulator on them. A timer watches for the result, copies it back and raises the NPU's interrupt.
 * So the firmware keeps the memory map that it ships with, and a run is truly asynchronous. */
#include <string.h>

#include "pmu_ethosu.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define COPY(region) ((void *)(0x61000000u + 0x1000000u * (uint32_t)(region)))
enum { COMMANDS, WEIGHTS, SCRATCH, FAST_SCRATCH, REGIONS };
enum { NPU_RUNNING = 0x01, NPU_DONE = 0x22 };

/* The same fields as MAILBOX in qemu.py. */
static volatile struct mailbox {
    uint32_t posted, answered, status, raises_interrupt, log2_macs, counts[6];
    uint32_t addresses[REGIONS], sizes[REGIONS], ports[REGIONS];
} *const mailbox = (struct mailbox *)0x60000000u;

static struct ethosu_driver *only;
static volatile bool is_waiting;
static struct {
    bool is_on;
    uint32_t mask, start, stop, events[4], counts[4], cycles;
} pmu;

void SysTick_Handler(void) {
    if (!is_waiting || mailbox->answered != mailbox->posted) return;
    is_waiting = false;
    for (int i = SCRATCH; i < REGIONS; i++) memcpy((void *)mailbox->addresses[i], COPY(i), mailbox->sizes[i]);
    for (int i = 0; i < 4; i++)
        if (pmu.is_on && pmu.mask >> i & 1) pmu.counts[i] += mailbox->counts[pmu.events[i]];
    if (pmu.is_on && pmu.mask & ETHOSU_PMU_CCNT_Msk && pmu.stop == ETHOSU_PMU_NPU_IDLE)
        pmu.cycles += mailbox->counts[pmu.start];
    if (mailbox->raises_interrupt) REGISTER(0xE000E204u) = 1u << (56 - 32);
}

int ethosu_init(struct ethosu_driver *driver, void *base, const void *fast, size_t size, uint32_t secure,
                uint32_t privileged) {
    if (!base || !secure || !privileged) return -1;
    *driver = (struct ethosu_driver){(uintptr_t)fast, size, ethosu_semaphore_create(), JOB_NONE, false};
    only = driver;
    REGISTER(0xE000E014u) = 32000; /* SysTick, once a millisecond. */
    REGISTER(0xE000E010u) = 7;
    return 0;
}

struct ethosu_driver *ethosu_reserve_driver(void) {
    while (only->reserved) __asm__ volatile("" ::: "memory"); /* Arm's would block for good too. */
    only->reserved = true;
    return only;
}

void ethosu_release_driver(struct ethosu_driver *driver) { driver->reserved = false; }

int ethosu_invoke_async(struct ethosu_driver *driver, const void *commands, int size, uint64_t *bases,
                        const size_t *sizes, int count, void *user) {
    const uint8_t *const bytes = commands;
    if (driver->job != JOB_NONE || memcmp(bytes, "COP1", 4) || size % 4) return -1;
    if ((bytes[8] & 15u) != mailbox->log2_macs) return -1;
    if (count > 2 && driver->fast_memory) {
        if (sizes[2] > driver->fast_memory_size) return -1;
        bases[2] = driver->fast_memory;
    }
    ethosu_flush_dcache(bases, sizes, count);
    for (int i = 0; i < REGIONS; i++) {
        const uint32_t address = i == COMMANDS ? (uintptr_t)commands : i <= count ? (uint32_t)bases[i - 1] : 0;
        mailbox->addresses[i] = address;
        mailbox->sizes[i] = i == COMMANDS ? (size_t)size : i <= count ? sizes[i - 1] : 0;
        mailbox->ports[i] = ethosu_config_select(address, i - 1);
        if (address % 16) return -1;
        memcpy(COPY(i), (const void *)address, mailbox->sizes[i]);
    }
    driver->job = JOB_RUNNING;
    ethosu_inference_begin(driver, user);
    mailbox->status = NPU_RUNNING;
    mailbox->posted++;
    is_waiting = true;
    return 0;
}

void ethosu_irq_handler(struct ethosu_driver *driver) {
    driver->job = JOB_DONE;
    ethosu_semaphore_give(driver->semaphore);
}

int ethosu_wait(struct ethosu_driver *driver, bool block) {
    if (driver->job == JOB_NONE) return -2;
    if (driver->job == JOB_RUNNING && !block) return 1;
    const bool is_late = ethosu_semaphore_take(driver->semaphore, UINT64_MAX) != 0;
    is_waiting = false;
    ethosu_invalidate_dcache(NULL, NULL, 0);
    ethosu_inference_end(driver, NULL);
    driver->job = JOB_NONE;
    return is_late || mailbox->status != NPU_DONE ? -1 : 0;
}

/* As in Arm's driver, firmware may replace these. */
#define WEAK __attribute__((weak))
static volatile int tokens;
WEAK void *ethosu_semaphore_create(void) { return NULL; }
WEAK int ethosu_semaphore_give(void *semaphore) { return tokens++, 0; }
WEAK int ethosu_semaphore_take(void *semaphore, uint64_t timeout) {
    while (!tokens) {}
    return tokens--, 0;
}
WEAK void ethosu_inference_begin(struct ethosu_driver *driver, void *user) {}
WEAK void ethosu_inference_end(struct ethosu_driver *driver, void *user) {}

typedef struct ethosu_driver *driver_t;
typedef enum ethosu_pmu_event_type event_t;
void ETHOSU_PMU_Enable(driver_t driver) { pmu.is_on = true; }
void ETHOSU_PMU_Disable(driver_t driver) { pmu.is_on = false; }
void ETHOSU_PMU_Set_EVTYPER(driver_t driver, uint32_t i, event_t event) { pmu.events[i] = event; }
void ETHOSU_PMU_PMCCNTR_CFG_Set_Start_Event(driver_t driver, event_t event) { pmu.start = event; }
void ETHOSU_PMU_PMCCNTR_CFG_Set_Stop_Event(driver_t driver, event_t event) { pmu.stop = event; }
void ETHOSU_PMU_CNTR_Enable(driver_t driver, uint32_t mask) { pmu.mask |= mask; }
void ETHOSU_PMU_CYCCNT_Reset(driver_t driver) { pmu.cycles = 0; }
void ETHOSU_PMU_EVCNTR_ALL_Reset(driver_t driver) { memset(pmu.counts, 0, sizeof pmu.counts); }
uint64_t ETHOSU_PMU_Get_CCNTR(driver_t driver) { return pmu.cycles; }
uint32_t ETHOSU_PMU_Get_EVCNTR(driver_t driver, uint32_t i) { return pmu.counts[i]; }
uint32_t ETHOSU_PMU_Get_STATUS(driver_t driver) { return mailbox->status; }
uint32_t ETHOSU_PMU_Get_QREAD(driver_t driver) { return 0; }
