// The epilogue. A thread holds sums of two columns of the result, eight apart, for each piece.
#pragma once

#include "../../../ptx/barrier.cuh"
#include "../../../ptx/mma.cuh"
#include "../../../ptx/tma.cuh"
#include "../../../ptx/vector.cuh"
#include "../../../ptx/wgmma.cuh"
#include "walk.cuh"

namespace pmpp::gemm::sm90_swap_ab {

template <typename Shape>
class Writer {
  using Format = typename Shape::Format;
  using Sums = typename Shape::Sums;
  static constexpr int kPerRound = kRoundTokens / 2, kRounds = Shape::kPerPiece / kPerRound;
  // Two pieces leave no registers to hold a tile's addresses during its product.
  static constexpr bool kLocatesEarly = Shape::kStack == 1;
  using Round = float[kPerRound];

 public:
  __device__ __forceinline__ Writer(const Params& params, uint32_t shared, int warp)
      : params_(params),
        consumer_(warp / 4),
        buffers_(shared + kBuffersOffset +
                 consumer_ * (by_tma() ? kBuffersForTma : kBuffers) * kRoundBytes),
        stores_(by_tma() && warp % 4 == 0) {
    // A buffer holds lines of the result. Their vectors are permuted against bank conflicts.
    const auto place = [&](int token, int weight) {
      return buffers_ + (params.out.swapped ? weight * 32 + (token / 8 ^ weight / 4 % 2) * 16
                                            : token * kSlabBytes + (weight / 8 ^ token % 8) * 16);
    };
    const int lane = threadIdx.x % 32;
    const int token = lane / 16 * 8, weight = threadIdx.x % kWarpgroup / 32 * 16 + lane / 8 % 2 * 8;
    places_[0] =
        params.out.swapped ? place(token, weight + lane % 8) : place(token + lane % 8, weight);
    places_[1] = place(first_token(), first_weight());
    ptx::pin(places_);
    if (stores_ && ptx::elect_one()) {
      ptx::prefetch_tensor_map(params.out_maps[0]);
      if (params.tokens % kRoundTokens) ptx::prefetch_tensor_map(params.out_maps[1]);
    }
  }

  // Does before the product what it can, since nothing hides the last epilogue.
  // A later load of the bias would also wait behind the producers'.
  __device__ __forceinline__ void prepare(const Tile& tile) {
    if constexpr (kLocatesEarly) {
      locate(tile);
      ptx::pin(to_);
      ptx::pin(rows_);
    }
    const Bias& bias = params_.bias;
    if (!bias.data) return;
    const char* const first = bias.data + tile.inner * bias.inner + tile.outer * bias.outer;
#pragma unroll
    for (int i = 0; i < 2 * Shape::kStack; ++i) {
      const int column = first_column(tile, i / 2) + in_piece() + i % 2 * 8;
      const char* const from = first + min(column, params_.n - 1) * bias.column;
      bias_[i] = bias.wide ? *reinterpret_cast<const uint32_t*>(from)
                           : *reinterpret_cast<const uint16_t*>(from);
    }
  }

  __device__ __forceinline__ bool is_usual() const {
    return params_.is_plain || (Shape::kStack == 2 && params_.is_swiglu);
  }

  __device__ __forceinline__ void write_usual(Sums& sums, const Tile& tile) {
    if (Shape::kStack == 1 || __builtin_expect(params_.is_plain, true))
      return write_plain(sums, tile);
    if constexpr (Shape::kStack == 2) write_swiglu(sums, tile);
  }

  // One copy of the code serves every round, since there is much of it.
  __device__ __forceinline__ void write_any(const Sums& sums, const Tile& tile) {
    if constexpr (!kLocatesEarly) locate(tile);
#pragma unroll 1
    for (int piece = 0; piece < pieces(); ++piece) {
      char* to = to_ + piece * params_.piece * params_.out.column;
      int round = 0;
#pragma unroll 1
      do {
        Round values;
        const int done = round * kRoundTokens;
        if (Shape::kStack == 2 && params_.keeps_sums) keep(sums, round, to);
        take(sums, piece * kRounds + round, [&](int i, float sum) { values[i] = sum; });
        if (params_.bias.data) add_bias(values, piece);
        activate(values, params_.activation);
        if (Shape::kStack == 2 && params_.gated) {
          take<kRounds>(sums, kRounds + round,
                        [&](int i, float sum) { values[i] = __fmul_rn(values[i], sum); });
        }
        if (params_.out.staged) {
          stage(values, to, (piece ? rows_[Shape::kStack - 1] : rows_[0]) - done);
        } else {
          scatter(values, corner(tile) + done * params_.out.row, first_column(tile, piece),
                  tile.rows - done);
        }
      } while (++round * kRoundTokens < tile.rows);
    }
  }

  // Zeros for the rows that belong to no group, by all the consumers in the grid.
  __device__ __forceinline__ void clear_from(int row) const {
#pragma unroll 1
    for (row += blockIdx.x; row < params_.m; row += gridDim.x) {
#pragma unroll 1
      for (int i = threadIdx.x; i < params_.n / 8; i += params_.consumers * kWarpgroup) {
        char* const to = params_.out.data + row * params_.out.row + i * sizeof(uint4);
        ptx::store_global(to, {});
        if (!params_.keeps_sums) continue;
        for (const int64_t distance : params_.out.kept) ptx::store_global(to + distance, {});
      }
    }
  }

  // Shared memory must outlive the stores that read it.
  __device__ __forceinline__ void close() const {
    if (stores_) ptx::tma_store_wait();
  }

 private:
  __device__ __forceinline__ bool by_tma() const { return !Shape::kGrouped && params_.out.by_tma; }

  __device__ __forceinline__ void locate(const Tile& tile) {
    const Output& out = params_.out;
    const int column = first_column(tile, 0) + first_weight();
    to_ = corner(tile) + first_token() * out.row + column * out.column;
#pragma unroll
    for (int piece = 0; piece < Shape::kStack; ++piece) {
      const bool inside =
          first_weight() < params_.piece && column + piece * params_.piece < params_.n;
      rows_[piece] = inside ? tile.rows - first_token() : 0;
    }
  }

  // Calls `use(values, piece, round)` for a tile's rounds, in straight code.
  template <typename Use>
  static __device__ __forceinline__ void each_round(Sums& sums, const Tile& tile, Use use) {
#pragma unroll
    for (int piece = 0; piece < Shape::kStack; ++piece) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        if (round > 0 && round * kRoundTokens >= tile.rows) break;
        use(reinterpret_cast<Round&>(sums[(piece * kRounds + round) * kPerRound]), piece, round);
      }
    }
  }

  // A staged result with no activation.
  __device__ __forceinline__ void write_plain(Sums& sums, const Tile& tile) {
    if (params_.bias.data) {
      each_round(sums, tile, [&](Round& values, int piece, int) { add_bias(values, piece); });
    }
    if (by_tma()) {
      if (tile.rows == 0) return;
      int column[] = {first_column(tile, 0)};
      ptx::pin(column);  // Or each store would work it out again, while the other warps wait.
      return each_round(sums, tile, [&](const Round& values, int piece, int round) {
        hand_to_tma(values, tile, column[0] + piece * kPiece, round * kRoundTokens);
      });
    }
    if constexpr (!kLocatesEarly) locate(tile);
    char* to;
    each_round(sums, tile, [&](const Round& values, int piece, int round) {
      if (round == 0) to = to_ + piece * params_.piece * params_.out.column;
      stage(values, to, rows_[piece] - round * kRoundTokens);
    });
  }

  // The consumer goes on without waiting for the stores to leave. `done` rows come before these.
  __device__ __forceinline__ void hand_to_tma(const Round& values, const Tile& tile, int column,
                                              int done) {
    fill(values, false);
    ptx::publish_to_tma();
    if (stores_) ptx::tma_store_wait<kBuffersForTma - 2>();
    meet();
    if (stores_ && ptx::elect_one()) {
      ptx::tma_store(
          done + kRoundTokens > params_.tokens ? params_.out_maps[1] : params_.out_maps[0],
          {column, tile.row + done, 0, tile.inner, tile.outer}, buffers_ + buffer_);
    }
    buffer_ = (buffer_ + kRoundBytes) % (kBuffersForTma * kRoundBytes);
  }

  // The gate that nearly all models have, in straight code too.
  __device__ __forceinline__ void write_swiglu(const Sums& sums, const Tile& tile) {
    locate(tile);
    char* to = to_;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (round > 0 && round * kRoundTokens >= tile.rows) break;
      Round values;
#pragma unroll
      for (int i = 0; i < kPerRound; ++i) {
        const int at = round * kPerRound + i;
        values[i] = __fmul_rn(silu(sums[at]), sums[Shape::kPerPiece + at]);
      }
      stage(values, to, rows_[0] - round * kRoundTokens);
    }
  }

  // A round of both products of a gated one, for its derivative.
  __device__ __forceinline__ void keep(const Sums& sums, int round, char* to) {
#pragma unroll 1
    for (int piece = 0; piece < 2; ++piece) {
      Round values;
      take(sums, piece * kRounds + round, [&](int i, float sum) { values[i] = sum; });
      char* beside = to + params_.out.kept[piece];
      stage(values, beside, rows_[0] - round * kRoundTokens);
    }
  }

  __device__ __forceinline__ char* corner(const Tile& tile) const {
    const Output& out = params_.out;
    return out.data + tile.inner * out.inner + tile.outer * out.outer + tile.row * out.row;
  }

  // Where the first of the two vectors starts that this thread writes in a staged round.
  __device__ __forceinline__ int first_token() const {
    return params_.out.swapped ? threadIdx.x % 2 * 8 : threadIdx.x % kWarpgroup / 8;
  }
  __device__ __forceinline__ int first_weight() const {
    return params_.out.swapped ? threadIdx.x % kWarpgroup / 2 : threadIdx.x % 8 * 8;
  }

  __device__ __forceinline__ int pieces() const {
    return Shape::kStack == 1 ? 1 : Shape::kStack - params_.gated;
  }

  __device__ __forceinline__ int first_column(const Tile& tile, int piece) const {
    return tile.column + ((params_.ping_pong ? 0 : consumer_ * pieces()) + piece) * params_.piece;
  }

  static __device__ __forceinline__ int in_piece() {
    return threadIdx.x % kWarpgroup / 32 * 16 + threadIdx.x % 32 / 4;
  }

  // Registers cannot be indexed, so this halves the range of rounds until one is left.
  template <int kFirst = 0, int kEnd = Shape::kStack * kRounds, typename Use>
  static __device__ __forceinline__ void take(const Sums& sums, int round, Use use) {
    if constexpr (kEnd - kFirst <= 1) {
      if constexpr (kFirst < kEnd) {
#pragma unroll
        for (int i = 0; i < kPerRound; ++i) use(i, ptx::copy_of(sums[kFirst * kPerRound + i]));
      }
    } else {
      constexpr int kMiddle = (kFirst + kEnd) / 2;
      round < kMiddle ? take<kFirst, kMiddle>(sums, round, use)
                      : take<kMiddle, kEnd>(sums, round, use);
    }
  }

  __device__ __forceinline__ void add_bias(Round& values, int piece) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t bits = piece ? bias_[2 * Shape::kStack - 2 + half] : bias_[half];
      const float term = params_.bias.wide ? __uint_as_float(bits) : Format::unpack(bits).x;
#pragma unroll
      for (int i = 0; i < kPerRound / 2; ++i) {
        float& value = values[i / 2 * 4 + 2 * half + i % 2];
        value = __fadd_rn(value, term);
      }
    }
  }

  __device__ __forceinline__ void fill(const Round& values, bool swapped) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] = Format::pack(values[8 * half + 2 * i], values[8 * half + 2 * i + 1]);
      }
      const uint32_t lines = places_[0] + buffer_ + half * 16 * kSlabBytes;
      ptx::store_matrices<true>(lines, pairs, !swapped);
      ptx::store_matrices<false>(lines, pairs, swapped);
    }
  }

  // After this the buffer is full, and nothing reads the next one.
  __device__ __forceinline__ void meet() const {
    ptx::named_barrier_wait(3 + consumer_, kWarpgroup);
  }

  // Goes through shared memory, so that neighbouring threads write a line's vectors.
  // `rows` counts from `to`, which moves on to the next round.
  __device__ __forceinline__ void stage(const Round& values, char*& to, int rows) {
    fill(values, params_.out.swapped);
    meet();
    const uint32_t from = places_[1] + buffer_;
    const uint4 lines[] = {ptx::load_shared(from), ptx::load_shared(from + 16 * kSlabBytes)};
#pragma unroll
    for (int half = 0; half < 2; ++half, to += 16 * params_.out.row) {
      if (16 * half < rows) ptx::store_global(to, lines[half]);
    }
    buffer_ ^= kRoundBytes;
  }

  // Straight from registers, to any strides.
  __device__ __forceinline__ void scatter(const Round& values, char* first, int column,
                                          int rows) const {
    const Output& out = params_.out;
    const int token = threadIdx.x % 4 * 2, columns = min(params_.piece, params_.n - column);
    column += in_piece();
    first += token * out.row + column * out.column;
#pragma unroll
    for (int eight = 0; eight < kRoundTokens / 8; ++eight, first += 8 * out.row) {
      if (eight > 0 && 8 * eight >= rows) break;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (8 * eight + i % 2 >= rows - token || i / 2 * 8 >= columns - in_piece()) continue;
        char* const to = first + i % 2 * out.row + i / 2 * 8 * out.column;
        const float value = values[4 * eight + i];
        if (out.wide) {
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
  const bool stores_;        // whether this warp gives TMA its rounds
  uint32_t places_[2];       // where this thread fills the first buffer, and where it reads it
  uint32_t buffer_ = 0;      // from the first buffer to the one that the next round fills
  char* to_;                 // this thread's first vector of the tile
  int rows_[Shape::kStack];  // from there down, or none if a piece ends before this thread's vector
  uint32_t bias_[2 * Shape::kStack] = {};
};

}  // namespace pmpp::gemm::sm90_swap_ab
