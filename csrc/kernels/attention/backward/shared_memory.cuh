// A pass's tile sizes, its shared memory, and the two pipelines in it.
#pragma once

#include "../../sm90/pipeline.cuh"
#include "mask_tile.cuh"

namespace pmpp::attention::backward {

// The pass of the keys keeps K and V, streams Q and dO, and gives dK and dV. The other pass keeps
// Q and dO, streams K and V, and gives dQ.
// Only a general variant takes a mask or a soft cap, whose code would cost the others registers.
template <typename ElementType, int kColumns, bool kIsOfKeys, bool kGeneral>
struct Shape {
  using Element = ElementType;
  static constexpr bool kOfKeys = kIsOfKeys, kIsGeneral = kGeneral;
  static constexpr int kHeadDim = kColumns, kPanels = kHeadDim / kPanel;
  static constexpr int kGradients = kOfKeys ? 2 : 1;
  // The registers hold 128 columns of a gradient. With wider heads, the two consumers take the same
  // rows and half of the columns each, and so both compute the same scores.
  static constexpr bool kIsWide = kHeadDim > 128;
  static constexpr int kBlockRows = kIsWide ? kTileRows : kConsumers * kTileRows;
  static constexpr int kConsumerColumns = kIsWide ? kHeadDim / kConsumers : kHeadDim;
  // The rows in a streamed tile: as many as the registers hold beside the gradients.
  static constexpr int kBlockN = kHeadDim == 64 && !kIsGeneral ? 128 : 64;
  // Where they fit, a consumer's own rows are operands in registers, which spares shared memory.
  static constexpr bool kOwnInRegisters = kOfKeys ? kHeadDim == 64 && kBlockN == 64 : !kIsWide;
  // Of one matrix. A stage holds two.
  static constexpr int kOwnBytes = kBlockRows * kPanels * kRowBytes;
  static constexpr int kStreamedBytes = kBlockN * kPanels * kRowBytes;
  static constexpr int kOwnStages = kHeadDim == 64 ? 2 : 1;
  static constexpr int kStages = ((kIsGeneral && !kIsWide ? 96 : 128) << 10) / (2 * kStreamedBytes);
  // The `QueryTile`s in a stage that holds queries.
  static constexpr int kQueryTiles = (kOfKeys ? kBlockN : kBlockRows) / kTileRows;
  // The widest heads leave no room for a mask in fp32.
  using WarpMask = MaskTile<kOfKeys ? kBlockN : kWarpRows, kOfKeys ? kWarpRows : kBlockN,
                            std::conditional_t<kIsWide, Element, float>>;
};

// A CTA's unit of work: a block of its own rows, and the tiles that stream past them.
struct Work {
  int batch, head, row, split;
  // The first streamed row, and the number of tiles. That is negative once no work is left.
  int begin, count;
};

template <typename Shape>
struct SharedMemory {
  char own[Shape::kOwnStages][2][Shape::kOwnBytes];
  char streamed[Shape::kStages][2][Shape::kStreamedBytes];
  QueryTile queries[Shape::kOfKeys ? Shape::kStages : Shape::kOwnStages][Shape::kQueryTiles];
  char masks[kConsumerWarps][Shape::kIsGeneral ? Shape::WarpMask::kBytes : 1];
  uint64_t own_barriers[Shape::kOwnStages][2], streamed_barriers[Shape::kStages][2];
  Work work[Shape::kOwnStages];

  static __device__ __forceinline__ SharedMemory& get() {
    extern __shared__ __align__(sm90::kSwizzleAlignment) char backward_memory[];
    return *reinterpret_cast<SharedMemory*>(backward_memory);
  }

  static __device__ __forceinline__ uint32_t address(const void* member) {
    return __cvta_generic_to_shared(member);
  }

  // A stage holds a `Work` too.
  static __device__ __forceinline__ sm90::Pipeline own_pipeline() {
    return {Shape::kOwnStages, sizeof own[0], address(get().own_barriers), address(get().own)};
  }

  static __device__ __forceinline__ sm90::Pipeline streamed_pipeline() {
    return {Shape::kStages, sizeof streamed[0], address(get().streamed_barriers),
            address(get().streamed)};
  }
};

}  // namespace pmpp::attention::backward
