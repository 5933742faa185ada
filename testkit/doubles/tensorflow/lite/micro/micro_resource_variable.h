#pragma once

#include <cstddef>
#include <cstdint>

namespace tflite {

struct MicroAllocator {
  static MicroAllocator *Create(uint8_t *arena, size_t bytes) {
    static MicroAllocator only;
    only = {arena, bytes};
    return &only;
  }
  uint8_t *arena;
  size_t bytes;
};

struct MicroResourceVariables {
  static MicroResourceVariables *Create(MicroAllocator *, int) { return nullptr; }
};

}  // namespace tflite
