// Finds which launches must wait for which, from the memory that they touch.
#pragma once

#include "cuda/recorder.h"

namespace minidnn::cuda {

// For each launch, the earlier ones that it must wait for, latest first, less those that it is known to wait for
// through others. The time grows with the number of launches, not with its square.
std::vector<std::vector<size_t>> dependencies(const std::vector<Launch>& launches);

}  // namespace minidnn::cuda
