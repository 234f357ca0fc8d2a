// The host side of attention, which all variants share.
#pragma once

#include "../driver.h"
#include "../step.h"
#include "params.cuh"

namespace pmpp::attention {

// Each leaves the addresses null.
Mask read_mask(const Settings& settings);
Extents read_extents(const Settings& settings);
Output read_output(const Settings& settings);
Indices read_indices(const Settings& settings, const char* name);
Band read_band(const Settings& settings);

// `head_dim` and `consumers` are the most that the kernel takes.
Step make_step(const Settings& settings, void (*kernel)(Params), int head_dim, int consumers);

}  // namespace pmpp::attention
