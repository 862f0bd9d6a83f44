// Declarations that stand in for the part of TFLite Micro that generated firmware calls. They let
// a test compile that firmware, and no more.
#pragma once
#include <cstddef>
#include <cstdint>

enum TfLiteStatus { kTfLiteOk };
struct TfLiteTensor {
    union { void *data; } data;
};

namespace tflite {
struct Model;
const Model *GetModel(const void *);
struct MicroOpResolver {};
template <unsigned> struct MicroMutableOpResolver : MicroOpResolver {
    TfLiteStatus AddEthosU(), AddDequantize(), AddEnergy(), AddCumSum();
};
struct MicroAllocator {
    static MicroAllocator *Create(uint8_t *arena, size_t size);
};
struct MicroResourceVariables {
    static MicroResourceVariables *Create(MicroAllocator *, int count);
};
struct MicroInterpreter {
    MicroInterpreter(const Model *, const MicroOpResolver &, MicroAllocator *, MicroResourceVariables *);
    ~MicroInterpreter();
    TfLiteStatus AllocateTensors(), Invoke();
    TfLiteTensor *input(size_t), *output(size_t);
};
}  // namespace tflite
