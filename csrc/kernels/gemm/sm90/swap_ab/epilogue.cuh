// sm90_swap_ab's epilogue, which transposes the accumulators back into rows of tokens. For each
// atom, a thread holds two columns of the result, eight apart.
#pragma once

#include "../../../ptx/barrier.cuh"
#include "../../../ptx/load_store.cuh"
#include "../../../ptx/mma.cuh"
#include "../../../ptx/pdl.cuh"
#include "../../../ptx/pin.cuh"
#include "../../../ptx/tma.cuh"
#include "../../common/direct_epilogue.cuh"
#include "tile_scheduler.cuh"

namespace pmpp::gemm::sm90_swap_ab {

template <typename Shape>
class Epilogue {
  using Format = typename Shape::Format;
  using Accumulators = typename Shape::Accumulators;
  static constexpr int kPerSubtile = kSubtileTokens / 2, kSubtiles = Shape::kPerAtom / kPerSubtile;
  // Two atoms leave no registers to hold a tile's addresses during its main loop.
  static constexpr bool kLocatesEarly = Shape::kAtoms == 1;
  // Two atoms leave no registers for a residual.
  static constexpr bool kMayAddResidual = Shape::kExtended && Shape::kAtoms == 1;
  using Subtile = float[kPerSubtile];

 public:
  __device__ __forceinline__ Epilogue(const Params& params, uint32_t shared, int warp)
      : params_(params),
        consumer_(warp / 4),
        buffers_(shared + kBuffersOffset +
                 consumer_ * (by_tma() ? kBuffersForTma : kBuffers) * kSubtileBytes),
        stores_(by_tma() && warp % 4 == 0) {
    // A buffer holds lines of the result, whose vectors are swizzled against bank conflicts.
    const auto offset = [&](int token, int weight) {
      return buffers_ + (params.out.swapped ? weight * 32 + (token / 8 ^ weight / 4 % 2) * 16
                                            : token * kBlockKBytes + (weight / 8 ^ token % 8) * 16);
    };
    const int lane = threadIdx.x % 32;
    const int token = lane / 16 * 8, weight = threadIdx.x % kWarpgroup / 32 * 16 + lane / 8 % 2 * 8;
    offsets_[0] =
        params.out.swapped ? offset(token, weight + lane % 8) : offset(token + lane % 8, weight);
    offsets_[1] = offset(first_token(), first_weight());
    ptx::pin(offsets_);
    if (stores_ && ptx::elect_one()) {
      ptx::prefetch_tensor_map(params.out_maps[0]);
      if (params.tokens % kSubtileTokens) ptx::prefetch_tensor_map(params.out_maps[1]);
    }
  }

  // Computes addresses and loads the bias before the main loop, since nothing overlaps a CTA's last
  // epilogue. A later load would also queue behind the producers' traffic.
  __device__ __forceinline__ void prepare(const Tile& tile) {
    product_ = tile.inner;
    if constexpr (kLocatesEarly) {
      locate(tile);
      ptx::pin(to_);
      ptx::pin(rows_);
    }
    if (kMayAddResidual) prefetch_residual(tile);
    const Bias& bias = this->bias();
    if (!bias.data) return;
    const char* const first = bias.data + tile.inner * bias.inner + tile.outer * bias.outer;
#pragma unroll
    for (int i = 0; i < 2 * Shape::kAtoms; ++i) {
      const int column = first_column(tile, i / 2) + weight_in_atom() + i % 2 * 8;
      const char* const from = first + min(column, n() - 1) * bias.column;
      bias_[i] = bias.is_fp32 ? *reinterpret_cast<const uint32_t*>(from)
                              : *reinterpret_cast<const uint16_t*>(from);
    }
  }

  // The usual epilogues, plain and SwiGLU, have unrolled code of their own.
  __device__ __forceinline__ bool is_usual() const {
    return (!Shape::kExtended && params_.is_plain) || (Shape::kAtoms == 2 && params_.is_swiglu);
  }

  __device__ __forceinline__ void write_usual(Accumulators& acc, const Tile& tile) {
    if (!Shape::kExtended && (Shape::kAtoms == 1 || __builtin_expect(params_.is_plain, true)))
      return write_plain(acc, tile);
    if constexpr (Shape::kAtoms == 2) write_swiglu(acc, tile);
  }

  // Every other case. The body is long, so the loop over the subtiles stays rolled.
  __device__ __forceinline__ void write_any(const Accumulators& acc, const Tile& tile) {
    if constexpr (!kLocatesEarly) locate(tile);
#pragma unroll 1
    for (int atom = 0; atom < atoms(); ++atom) {
      char* to = to_ + atom * params_.atom_weights * params_.out.column;
      int subtile = 0;
#pragma unroll 1
      do {
        Subtile values;
        const int done = subtile * kSubtileTokens;
        if (Shape::kAtoms == 2 && params_.stores_aux) store_products(acc, subtile, to);
        read_subtile(acc, atom * kSubtiles + subtile,
                     [&](int i, float value) { values[i] = value; });
        if (params_.bias.data) add_bias(values, atom);
        activate<Format, Shape::kExtended>(values, params_.activation);
        if (Shape::kAtoms == 2 && params_.gated) {
          read_subtile<kSubtiles>(acc, kSubtiles + subtile, [&](int i, float value) {
            if (Shape::kExtended) value = Format::unpack(Format::pack(value, 0.f)).x;
            values[i] = __fmul_rn(values[i], value);
          });
        }
        if (kMayAddResidual && params_.residual.data) add_residual(values, tile, done);
        if (params_.out.staged) {
          store_staged(values, to, (atom ? rows_[Shape::kAtoms - 1] : rows_[0]) - done);
        } else {
          store_directly(values, tile_address(tile) + done * params_.out.row,
                         first_column(tile, atom), tile.rows - done);
        }
      } while (++subtile * kSubtileTokens < tile.rows);
    }
  }

  // Zeroes the rows that belong to no group. All the consumers in the grid share this.
  __device__ __forceinline__ void clear_from(int row) const {
#pragma unroll 1
    for (row += blockIdx.x; row < params_.m; row += gridDim.x) {
#pragma unroll 1
      for (int i = threadIdx.x; i < params_.n / 8; i += params_.consumers * kWarpgroup) {
        char* const to = params_.out.data + row * params_.out.row + i * sizeof(uint4);
        ptx::store_global(to, {});
        if (!params_.stores_aux) continue;
        for (const int64_t distance : params_.out.kept) ptx::store_global(to + distance, {});
      }
    }
  }

  // Shared memory must outlive the stores that read it.
  __device__ __forceinline__ void close() const {
    if (stores_) ptx::tma_store_wait();
  }

 private:
  __device__ __forceinline__ bool by_tma() const { return Shape::kIsDense && params_.out.by_tma; }

  // Those of the tile's product. A joined launch takes only the plain path, which uses these.
  __device__ __forceinline__ const Output& out() const {
    return Shape::kJoined ? joined(params_).outs[product_] : params_.out;
  }
  __device__ __forceinline__ const Bias& bias() const {
    return Shape::kJoined ? joined(params_).biases[product_] : params_.bias;
  }
  __device__ __forceinline__ int n() const {
    return Shape::kJoined ? joined(params_).spans[product_].count : params_.n;
  }

  __device__ __forceinline__ void locate(const Tile& tile) {
    const Output& out = this->out();
    const int column = first_column(tile, 0) + first_weight();
    to_ = tile_address(tile) + first_token() * out.row + column * out.column;
#pragma unroll
    for (int atom = 0; atom < Shape::kAtoms; ++atom) {
      const bool inside =
          first_weight() < params_.atom_weights && column + atom * params_.atom_weights < n();
      rows_[atom] = inside ? tile.rows - first_token() : 0;
    }
  }

  // Calls `use(values, atom, subtile)` for each of a tile's subtiles, fully unrolled.
  template <typename Use>
  static __device__ __forceinline__ void for_each_subtile(Accumulators& acc, const Tile& tile,
                                                          Use use) {
#pragma unroll
    for (int atom = 0; atom < Shape::kAtoms; ++atom) {
#pragma unroll
      for (int subtile = 0; subtile < kSubtiles; ++subtile) {
        if (subtile > 0 && subtile * kSubtileTokens >= tile.rows) break;
        use(reinterpret_cast<Subtile&>(acc[(atom * kSubtiles + subtile) * kPerSubtile]), atom,
            subtile);
      }
    }
  }

  // A staged result with no activation.
  __device__ __forceinline__ void write_plain(Accumulators& acc, const Tile& tile) {
    if (bias().data) {
      for_each_subtile(acc, tile, [&](Subtile& values, int atom, int) { add_bias(values, atom); });
    }
    if (by_tma()) {
      if (tile.rows == 0) return;
      int column[] = {first_column(tile, 0)};
      ptx::pin(column);  // Else each store would recompute it while the other warps wait.
      return for_each_subtile(acc, tile, [&](const Subtile& values, int atom, int subtile) {
        store_by_tma(values, tile, column[0] + atom * kAtomWeights, subtile * kSubtileTokens);
      });
    }
    if constexpr (!kLocatesEarly) locate(tile);
    char* to;
    for_each_subtile(acc, tile, [&](const Subtile& values, int atom, int subtile) {
      if (subtile == 0) to = to_ + atom * params_.atom_weights * params_.out.column;
      store_staged(values, to, rows_[atom] - subtile * kSubtileTokens);
    });
  }

  // Stores a subtile through TMA, and does not wait for it. `done` rows of the tile come before it.
  __device__ __forceinline__ void store_by_tma(const Subtile& values, const Tile& tile, int column,
                                               int done) {
    fill(values, false);
    ptx::fence_proxy_async();
    if (stores_) ptx::tma_store_wait<kBuffersForTma - 2>();
    sync_warpgroup();
    if (stores_ && ptx::elect_one()) {
      ptx::tma_store(
          done + kSubtileTokens > params_.tokens ? params_.out_maps[1] : params_.out_maps[0],
          {column, tile.row + done, 0, tile.inner, tile.outer}, buffers_ + buffer_);
    }
    buffer_ = (buffer_ + kSubtileBytes) % (kBuffersForTma * kSubtileBytes);
  }

  // silu(first atom) * second atom, the gate that nearly all models have. In an extended variant a
  // gate is always stepwise.
  __device__ __forceinline__ void write_swiglu(const Accumulators& acc, const Tile& tile) {
    locate(tile);
    char* to = to_;
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      if (subtile > 0 && subtile * kSubtileTokens >= tile.rows) break;
      Subtile values;
#pragma unroll
      for (int i = 0; i < kPerSubtile; i += 2) {
        const float* const first = acc + subtile * kPerSubtile + i;
        float gates[] = {first[0], first[1]};
        float ups[] = {first[Shape::kPerAtom], first[Shape::kPerAtom + 1]};
        if (Shape::kExtended) round_to<Format>(gates), round_to<Format>(ups);
#pragma unroll
        for (float& x : gates) x = Shape::kExtended ? torch_silu(x) : silu(x);
        if (Shape::kExtended) round_to<Format>(gates);
        values[i] = __fmul_rn(gates[0], ups[0]), values[i + 1] = __fmul_rn(gates[1], ups[1]);
      }
      store_staged(values, to, rows_[0] - subtile * kSubtileTokens);
    }
  }

  // Stores a subtile of both products of a gated call, which its backward needs.
  __device__ __forceinline__ void store_products(const Accumulators& acc, int subtile, char* to) {
#pragma unroll 1
    for (int atom = 0; atom < 2; ++atom) {
      Subtile values;
      read_subtile(acc, atom * kSubtiles + subtile, [&](int i, float value) { values[i] = value; });
      char* beside = to + params_.out.kept[atom];
      store_staged(values, beside, rows_[0] - subtile * kSubtileTokens);
    }
  }

  __device__ __forceinline__ char* tile_address(const Tile& tile) const {
    const Output& out = this->out();
    return out.data + tile.inner * out.inner + tile.outer * out.outer + tile.row * out.row;
  }

  // The start of the first of the two vectors that this thread stores of a staged subtile.
  __device__ __forceinline__ int first_token() const {
    return params_.out.swapped ? threadIdx.x % 2 * 8 : threadIdx.x % kWarpgroup / 8;
  }
  __device__ __forceinline__ int first_weight() const {
    return params_.out.swapped ? threadIdx.x % kWarpgroup / 2 : threadIdx.x % 8 * 8;
  }

  __device__ __forceinline__ int atoms() const {
    return Shape::kAtoms == 1 ? 1 : Shape::kAtoms - params_.gated;
  }

  __device__ __forceinline__ int first_column(const Tile& tile, int atom) const {
    return tile.column +
           ((params_.ping_pong ? 0 : consumer_ * atoms()) + atom) * params_.atom_weights;
  }

  static __device__ __forceinline__ int weight_in_atom() {
    return threadIdx.x % kWarpgroup / 32 * 16 + threadIdx.x % 32 / 4;
  }

  // Calls `use(i, value)` for a subtile's accumulators. Registers have no run-time index, so this
  // finds the subtile by a binary search.
  template <int kFirst = 0, int kEnd = Shape::kAtoms * kSubtiles, typename Use>
  static __device__ __forceinline__ void read_subtile(const Accumulators& acc, int subtile,
                                                      Use use) {
    if constexpr (kEnd - kFirst <= 1) {
      if constexpr (kFirst < kEnd) {
#pragma unroll
        for (int i = 0; i < kPerSubtile; ++i)
          use(i, ptx::opaque_copy(acc[kFirst * kPerSubtile + i]));
      }
    } else {
      constexpr int kMiddle = (kFirst + kEnd) / 2;
      subtile < kMiddle ? read_subtile<kFirst, kMiddle>(acc, subtile, use)
                        : read_subtile<kMiddle, kEnd>(acc, subtile, use);
    }
  }

  __device__ __forceinline__ void add_bias(Subtile& values, int atom) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t bits = atom ? bias_[2 * Shape::kAtoms - 2 + half] : bias_[half];
      const float addend = bias().is_fp32 ? __uint_as_float(bits) : Format::unpack(bits).x;
#pragma unroll
      for (int i = 0; i < kPerSubtile / 2; ++i) {
        float& value = values[i / 2 * 4 + 2 * half + i % 2];
        value = __fadd_rn(value, addend);
      }
    }
  }

  __device__ __forceinline__ const char* residual_at(const Tile& tile, int token,
                                                     int column) const {
    const Residual& residual = params_.residual;
    return residual.data + tile.inner * residual.inner + tile.outer * residual.outer +
           (tile.row + token) * residual.row + int64_t{column} * 2;
  }

  __device__ __forceinline__ void prefetch_residual(const Tile& tile) const {
    const int column = first_column(tile, 0);
    if (!params_.residual.data || column >= params_.n) return;
#pragma unroll 1
    for (int token = threadIdx.x % kWarpgroup; token < tile.rows; token += kWarpgroup) {
      ptx::prefetch_to_l2(residual_at(tile, token, column));
    }
  }

  // A warp loads its part of the subtile as 8×8 matrices, and transposes them as the accumulators
  // are. `done` rows of the tile come before the subtile.
  __device__ __forceinline__ void add_residual(Subtile& values, const Tile& tile, int done) const {
    const int token = done + threadIdx.x % 32 / 4, column = first_column(tile, 0);
    const int weight = threadIdx.x % kWarpgroup / 32 * 16 + threadIdx.x % 4 * 2;
    const int columns = min(params_.atom_weights, params_.n - column) - weight;
    const char* const first = residual_at(tile, token, column + weight);
    uint32_t pairs[kPerSubtile / 2] = {};
#pragma unroll
    for (int i = 0; i < kPerSubtile / 2; ++i) {
      const int down = i / 2 * 8, across = i % 2 * 8;
      if (token + down < tile.rows && across < columns) {
        pairs[i] =
            *reinterpret_cast<const uint32_t*>(first + down * params_.residual.row + 2 * across);
      }
    }
#pragma unroll
    for (int i = 0; i < kPerSubtile / 2; ++i) {
      add_pair<Format>(values + 2 * i, ptx::movmatrix(pairs[i]));
    }
  }

  __device__ __forceinline__ void fill(const Subtile& values, bool swapped) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] = Format::pack(values[8 * half + 2 * i], values[8 * half + 2 * i + 1]);
      }
      const uint32_t lines = offsets_[0] + buffer_ + half * 16 * kBlockKBytes;
      ptx::stmatrix<true>(lines, pairs, !swapped);
      ptx::stmatrix<false>(lines, pairs, swapped);
    }
  }

  // After this barrier the buffer is full, and nothing still reads the next one. Barriers 0 to 2
  // belong to warp_roles.cuh.
  __device__ __forceinline__ void sync_warpgroup() const {
    ptx::named_barrier_sync(3 + consumer_, kWarpgroup);
  }

  // Stores a subtile through shared memory, so that neighbouring threads write neighbouring
  // vectors. `rows` counts from `to`, which moves on to the next subtile.
  __device__ __forceinline__ void store_staged(const Subtile& values, char*& to, int rows) {
    fill(values, params_.out.swapped);
    sync_warpgroup();
    const uint32_t from = offsets_[1] + buffer_;
    const uint4 lines[] = {ptx::load_shared(from), ptx::load_shared(from + 16 * kBlockKBytes)};
#pragma unroll
    for (int half = 0; half < 2; ++half, to += 16 * out().row) {
      if (16 * half < rows) ptx::store_global(to, lines[half]);
    }
    buffer_ ^= kSubtileBytes;
  }

  // Stores a subtile straight from registers, at any strides.
  __device__ __forceinline__ void store_directly(const Subtile& values, char* first, int column,
                                                 int rows) const {
    const Output& out = params_.out;
    const int token = threadIdx.x % 4 * 2, columns = min(params_.atom_weights, params_.n - column);
    column += weight_in_atom();
    first += token * out.row + column * out.column;
#pragma unroll
    for (int eight = 0; eight < kSubtileTokens / 8; ++eight, first += 8 * out.row) {
      if (eight > 0 && 8 * eight >= rows) break;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (8 * eight + i % 2 >= rows - token || i / 2 * 8 >= columns - weight_in_atom()) continue;
        char* const to = first + i % 2 * out.row + i / 2 * 8 * out.column;
        const float value = values[4 * eight + i];
        if (out.is_fp32) {
          *reinterpret_cast<float*>(to) = value;
        } else {
          *reinterpret_cast<uint16_t*>(to) = Format::pack(value, 0.f);
        }
      }
    }
  }

  const Params& params_;
  const int consumer_;
  const uint32_t buffers_;
  const bool stores_;        // whether this warp issues the TMA stores
  uint32_t offsets_[2];      // where this thread fills the first buffer, and where it reads it
  uint32_t buffer_ = 0;      // from the first buffer to the one that the next subtile fills
  int product_;              // the tile's, in a joined launch
  char* to_;                 // this thread's first vector of the tile
  int rows_[Shape::kAtoms];  // from there down, or none if an atom ends before this thread's vector
  uint32_t bias_[2 * Shape::kAtoms] = {};
};

}  // namespace pmpp::gemm::sm90_swap_ab
