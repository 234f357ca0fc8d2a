// The host side of attention's backward pass, which all variants share.
#pragma once

#include "../launch.cuh"
#include "params.cuh"

namespace pmpp::attention::backward {

// Each leaves the addresses null.
TensorRef read_strides(const Settings& settings, const char* name);
Records read_records(const Settings& settings);
Gradients read_gradients(const Settings& settings, bool of_keys);

// A CTA keeps `block_rows` rows, and a streamed tile has `block_n`.
Step make_step(const Settings& settings, const Launcher& launch, bool of_keys, int block_rows,
               int block_n);

}  // namespace pmpp::attention::backward
