"""Boards and reference systems. Their clocks and memory timing are in boards.ini."""

from dataclasses import dataclass
from pathlib import Path

from ethosc.target.firmware import ALIF, HIMAX, NXP, OPENMV, Firmware

SYSTEMS_FILE = Path(__file__).with_name("boards.ini")


@dataclass(frozen=True)
class Board:
    """A preset, and the files that its figures come from."""

    name: str
    description: str
    target: str
    system_config: str
    memory_mode: str
    sram_size: int  # bytes in the region that holds the arena, which firmware may share
    sources: tuple[str, ...]
    firmware: Firmware | None = None


def _github(repository: str, commit: str, path: str) -> str:
    return f"https://github.com/{repository}/blob/{commit}/{path}"


def _evaluation_kit(commit: str, path: str) -> str:
    """Alif's fork of Arm's ML evaluation kit, which holds both companies' platform files."""
    return _github("alifsemi/alif_ml-embedded-evaluation-kit", commit, path)


_KIB = 1024
_PLATFORMS = "scripts/cmake/platforms"
_RUNNER = "examples/arm/executor_runner"
_FVP_SCRIPT = _github("pytorch/executorch", "01b05b9088c2", "backends/arm/scripts/run_fvp.sh")
_ALIF_SOURCES = (
    _evaluation_kit("0512f5c3a9e0", "docs/deploying_model.md"),
    _evaluation_kit("3143498df8f7", "scripts/vela/ensemble_vela.ini"),
)

_BOARDS = (
    Board(
        name="corstone-300",
        description="Arm Corstone-300 FVP",
        target="ethos-u55-128",
        system_config="Ethos_U55_High_End_Embedded",
        memory_mode="Shared_Sram",
        sram_size=2048 * _KIB,
        sources=(
            _FVP_SCRIPT,
            _github("pytorch/executorch", "5c820ba4a961", f"{_RUNNER}/Corstone-300.ld"),
        ),
    ),
    Board(
        name="corstone-310",
        description="Arm Corstone-310 FVP",
        target="ethos-u55-256",
        system_config="Ethos_U55_High_End_Embedded",
        memory_mode="Shared_Sram",
        sram_size=2048 * _KIB,
        sources=(
            "https://developer.arm.com/Tools%20and%20Software/Fixed%20Virtual%20Platforms/IoT%20FVPs",
            _evaluation_kit("1913090869ec", f"{_PLATFORMS}/mps3/sse-310/mps3-sse-310.sct"),
        ),
    ),
    Board(
        name="corstone-315",
        description="Arm Corstone-315 FVP",
        target="ethos-u65-256",
        system_config="Ethos_U65_High_End",
        memory_mode="Dedicated_Sram_384KB",
        sram_size=2048 * _KIB,
        sources=(
            _evaluation_kit("0661d6a25cdc", f"{_PLATFORMS}/mps4/build_configuration.cmake"),
            _evaluation_kit("4cef9acc2624", f"{_PLATFORMS}/mps4/sse-315/mps4-sse-315.sct"),
        ),
    ),
    Board(
        name="corstone-320",
        description="Arm Corstone-320 FVP",
        target="ethos-u85-256",
        system_config="Ethos_U85_SYS_DRAM_Mid",
        memory_mode="Shared_Sram",
        sram_size=4096 * _KIB,
        sources=(
            _FVP_SCRIPT,
            _github("pytorch/executorch", "0189e1bd4c9f", f"{_RUNNER}/Corstone-320.ld"),
        ),
    ),
    Board(
        name="alif-e7-hp",
        description="Alif Ensemble E7, high-performance core, weights in MRAM",
        target="ethos-u55-256",
        system_config="Ethos_U55_RTSS_HP_SRAM_MRAM",
        memory_mode="Shared_Sram",
        sram_size=2560 * _KIB,
        sources=(
            *_ALIF_SOURCES,
            _evaluation_kit("13ec7ce50719", f"{_PLATFORMS}/alif/AE722F80F55D5/rtss_hp/RTSS-HP.sct"),
        ),
    ),
    Board(
        name="alif-e7-he",
        description="Alif Ensemble E7, high-efficiency core, weights in MRAM",
        target="ethos-u55-128",
        system_config="Ethos_U55_RTSS_HE_SRAM_MRAM",
        memory_mode="Shared_Sram",
        sram_size=2560 * _KIB,
        sources=(
            *_ALIF_SOURCES,
            _evaluation_kit("14340fbdc75c", f"{_PLATFORMS}/alif/AE722F80F55D5/rtss_he/RTSS-HE.sct"),
        ),
    ),
    Board(
        name="alif-e8",
        description="Alif Ensemble E8, its U85, weights in MRAM",
        target="ethos-u85-256",
        system_config="Ethos_U85_SRAM_MRAM",
        memory_mode="Shared_Sram",
        sram_size=4096 * _KIB,
        sources=tuple(
            _github("alifsemi/sdk-alif", "ae36368fa329", f"samples/modules/executorch/{path}")
            for path in (
                "ensemble_vela.ini",
                "alif_asr/sram1_temp_buf.ld",
                "kws_ethosu/src/main.cpp",
            )
        ),
        firmware=ALIF,
    ),
    Board(
        name="openmv-ae3",
        description="OpenMV AE3, main core, weights in OSPI flash",
        target="ethos-u55-256",
        system_config="Ethos_U55_RTSS_HP_SRAM_OSPI",
        memory_mode="Shared_Sram",
        sram_size=4096 * _KIB,
        sources=(
            _github("openmv/openmv", "0523fef58233", "ports/alif/alif.mk"),
            _github("openmv/openmv", "61d452120b19", "tools/vela.ini"),
            _github("openmv/openmv", "15615dce0fb9", "boards/OPENMV_AE3/board_config.h"),
            _github("openmv/openmv", "07203e977480", "lib/tflm/tflm_backend.cc"),
            _github("openmv/openmv", "0dddc9f4d787", "scripts/libraries/ml/ml/preprocessing.py"),
        ),
        firmware=OPENMV,
    ),
    Board(
        name="grove-vision-ai-v2",
        description="Seeed Grove Vision AI V2 (Himax WE2), weights in flash",
        target="ethos-u55-64",
        system_config="Ethos_U55_Grove_Vision_AI_V2",
        memory_mode="Shared_Sram",
        sram_size=1924 * _KIB,
        sources=(
            _github("HimaxWiseEyePlus/YOLOv8_on_WE2", "04d87782eac1", "README.md"),
            "Seeed's vela_config.ini, as printed in its guide to deploying YOLOv8 pose",
            *(
                _github(
                    "HimaxWiseEyePlus/Seeed_Grove_Vision_AI_Module_V2",
                    "04aab3e81d1b",
                    f"EPII_CM55M_APP_S/app/scenario_app/tflm_yolov8_od/{path}",
                )
                for path in ("TFLM_yolov8_od_S_only.ld", "cvapp_yolov8n_ob.cpp")
            ),
        ),
        firmware=HIMAX,
    ),
    Board(
        name="renesas-ra8p1",
        description="Renesas RA8P1, weights in MRAM",
        target="ethos-u55-256",
        system_config="Ethos_U55_RA8P1",
        memory_mode="Shared_Sram",
        sram_size=1664 * _KIB,
        sources=(
            _github("renesas/ruhmi-mcu-tflm", "542fb58cf16b", "scripts/mcu_compile_tflm.py"),
            _github(
                "zephyrproject-rtos/zephyr", "06a6ef3d031d", "boards/renesas/ek_ra8p1/doc/index.rst"
            ),
        ),
    ),
    Board(
        name="nuvoton-m55m1",
        description="Nuvoton M55M1, weights in flash",
        target="ethos-u55-256",
        system_config="Ethos_U55_M55M1",
        memory_mode="Shared_Sram",
        sram_size=1344 * _KIB,
        sources=(
            _github("OpenNuvoton/NuML_Toolkit", "0720bcd3e34d", "vela/default_vela.ini"),
            _github(
                "OpenNuvoton/ML_M55M1_SampleCode",
                "db6eb6bc8098",
                "M55M1BSP-3.01.004/SampleCode/NuEdgeWise/ObjectTracker_YOLOv8n/KEIL/M55M1.scatter",
            ),
        ),
    ),
    Board(
        name="synaptics-sr100",
        description="Synaptics Astra SR100 series, arena in VMEM, weights in LPMEM",
        target="ethos-u55-128",
        system_config="Ethos_U55_SR100_VMEM_LPMEM",
        memory_mode="Shared_Sram",
        sram_size=1500 * _KIB,
        sources=tuple(
            _github(
                "synaptics-astra-mcu/sr-model-compiler",
                "1ab807f366da",
                f"src/sr_model_compiler/{path}",
            )
            for path in ("config/sr100_system_config.ini", "sr_model_compiler.py")
        ),
    ),
    Board(
        name="infineon-psoc-edge-e84",
        description="Infineon PSOC Edge E84, weights and arena in SoCMEM",
        target="ethos-u55-128",
        system_config="Ethos_U55_PSE84",
        memory_mode="Sram_Only",
        sram_size=2800 * _KIB,
        sources=(
            *(
                _github("Infineon/psoc-edge-nvidia-tao", "83a9fc481e15", f"peoplenet_tao/{path}")
                for path in ("vela.ini", "README.md")
            ),
            _github("Infineon/TARGET_KIT_PSE84_EVAL_EPC2", "5667e87d32fa", "config/design.modus"),
        ),
    ),
    Board(
        name="nxp-imx93",
        description="NXP i.MX 93, weights and arena in DRAM",
        target="ethos-u65-256",
        # NXP's own Vela has the figures of this section as its defaults.
        system_config="Ethos_U65_High_End",
        memory_mode="Dedicated_Sram_384KB",
        sram_size=384 * _KIB,
        sources=(_github("nxp-imx/ethos-u-vela", "a6f65663db12", "ethosu/vela/vela.py"),),
        firmware=NXP,
    ),
)

BOARDS = {board.name: board for board in _BOARDS}
