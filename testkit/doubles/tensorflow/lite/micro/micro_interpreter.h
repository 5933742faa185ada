#pragma once

#include <cstdint>

#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"
#include "tensorflow/lite/micro/micro_profiler_interface.h"
#include "tensorflow/lite/micro/micro_resource_variable.h"
#include "tensorflow/lite/schema/schema_generated.h"

struct TfLiteTensor {
  union {
    char *raw;
  } data;
  size_t bytes;
};

extern "C" {
bool (*on_allocate)(const void *model, const char *kernels, size_t arena_bytes);
size_t (*on_offset)(bool is_output, size_t index);
size_t (*on_bytes)(bool is_output, size_t index);
bool (*on_invoke)();
}

namespace tflite {

class MicroInterpreter {
 public:
  MicroInterpreter(const Model *model, const MicroOpResolver &resolver, uint8_t *arena, size_t bytes, void *,
                   MicroProfilerInterface *profiler)
      : model_(model), resolver_(resolver), arena_(arena), bytes_(bytes), profiler_(profiler) {}
  MicroInterpreter(const Model *model, const MicroOpResolver &resolver, MicroAllocator *allocator,
                   MicroResourceVariables *variables, MicroProfilerInterface *profiler)
      : MicroInterpreter(model, resolver, allocator->arena, allocator->bytes, variables, profiler) {}
  TfLiteStatus AllocateTensors() { return status(on_allocate(model_, resolver_.kernels.c_str(), bytes_)); }
  TfLiteStatus Invoke() {
    for (const char *tag : {"FIRST", "SECOND"}) profiler_->EndEvent(profiler_->BeginEvent(tag));
    return status(on_invoke());
  }
  size_t arena_used_bytes() const { return bytes_ - 1; }
  TfLiteTensor *input(size_t index) { return at(false, index); }
  TfLiteTensor *output(size_t index) { return at(true, index); }

 private:
  static TfLiteStatus status(bool ok) { return ok ? kTfLiteOk : kTfLiteError; }
  TfLiteTensor *at(bool is_output, size_t index) {
    tensor_.bytes = on_bytes(is_output, index);
    tensor_.data.raw = reinterpret_cast<char *>(arena_ + on_offset(is_output, index));
    return &tensor_;
  }

  const Model *model_;
  const MicroOpResolver &resolver_;
  uint8_t *arena_;
  size_t bytes_;
  MicroProfilerInterface *profiler_;
  TfLiteTensor tensor_;
};

}  // namespace tflite
