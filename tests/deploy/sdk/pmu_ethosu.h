/* A stand-in for the driver's interface to the NPU's counters. qemu.py numbers the events alike. */
#pragma once
#include "ethosu_driver.h"

#define ETHOSU_PMU_CCNT_Msk (1UL << 31)

enum ethosu_pmu_event_type {
    ETHOSU_PMU_NPU_IDLE,
    ETHOSU_PMU_NPU_ACTIVE,
#ifdef ETHOSU85
    ETHOSU_PMU_SRAM_RD_DATA_BEAT_RECEIVED,
    ETHOSU_PMU_EXT_RD_DATA_BEAT_RECEIVED,
    ETHOSU_PMU_SRAM_WR_DATA_BEAT_WRITTEN,
    ETHOSU_PMU_EXT_WR_DATA_BEAT_WRITTEN,
#else
    ETHOSU_PMU_AXI0_RD_DATA_BEAT_RECEIVED,
    ETHOSU_PMU_AXI1_RD_DATA_BEAT_RECEIVED,
    ETHOSU_PMU_AXI0_WR_DATA_BEAT_WRITTEN,
    ETHOSU_PMU_AXI1_WR_DATA_BEAT_WRITTEN,
#endif
};

void ETHOSU_PMU_Enable(struct ethosu_driver *);
void ETHOSU_PMU_Disable(struct ethosu_driver *);
void ETHOSU_PMU_Set_EVTYPER(struct ethosu_driver *, uint32_t, enum ethosu_pmu_event_type);
void ETHOSU_PMU_PMCCNTR_CFG_Set_Start_Event(struct ethosu_driver *, enum ethosu_pmu_event_type);
void ETHOSU_PMU_PMCCNTR_CFG_Set_Stop_Event(struct ethosu_driver *, enum ethosu_pmu_event_type);
void ETHOSU_PMU_CNTR_Enable(struct ethosu_driver *, uint32_t mask);
void ETHOSU_PMU_CYCCNT_Reset(struct ethosu_driver *);
void ETHOSU_PMU_EVCNTR_ALL_Reset(struct ethosu_driver *);
uint64_t ETHOSU_PMU_Get_CCNTR(struct ethosu_driver *);
uint32_t ETHOSU_PMU_Get_EVCNTR(struct ethosu_driver *, uint32_t);
uint32_t ETHOSU_PMU_Get_STATUS(struct ethosu_driver *);
uint32_t ETHOSU_PMU_Get_QREAD(struct ethosu_driver *);
