// The kernels for a 16-bit format. Each list is a file's worth of compile time, so they build at
// once.
#pragma once

#include "kernel.cuh"

namespace pmpp::matmul::hopper {

template <typename Format>
std::vector<Registration> offer_narrow() {
  return {offer<Format, 1, 16, 4>(), offer<Format, 1, 32, 2>(), offer<Format, 1, 32, 4>(),
          offer<Format, 1, 64, 1>(), offer<Format, 1, 64, 2>(), offer<Format, 1, 96, 1>()};
}

template <typename Format>
std::vector<Registration> offer_medium() {
  return {offer<Format, 1, 128, 1>(), offer<Format, 1, 160, 1>(), offer<Format, 2, 128, 1>(),
          offer<Format, 1, 192, 1, Rows::kShifted>()};
}

template <typename Format>
std::vector<Registration> offer_wide() {
  return {offer<Format, 1, 192, 1>(), offer<Format, 1, 224, 1>(),
          offer<Format, 1, 256, 1>(), offer<Format, 2, 160, 1>(),
          offer<Format, 2, 192, 1>(), offer<Format, 1, 256, 1, Rows::kShifted>()};
}

}  // namespace pmpp::matmul::hopper
