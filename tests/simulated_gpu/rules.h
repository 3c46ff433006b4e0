// Where CUDA's kernels ask more of their arguments than the CPU's, or take more than one launch.

#pragma once

#include <ATen/core/ivalue.h>

using Arguments = c10::ArrayRef<c10::IValue>;

// Whether one kernel can walk all the lists among `arguments` side by side. If not, CUDA does a
// foreach operation tensor by tensor.
bool are_alike(Arguments arguments, bool casts) {
  std::vector<at::Tensor> first;
  for (const c10::IValue& argument : arguments) {
    if (!argument.isTensorList()) continue;
    auto list = argument.toTensorVector();
    if (first.empty()) first = list;
    if (list.size() != first.size()) return false;
    for (size_t i = 0; i < list.size(); i++) {
      const at::Tensor &tensor = list[i], &like = first[i];
      auto dtype = (casts ? list : first)[0].dtype();
      if (tensor.device() != first[0].device() || tensor.dtype() != dtype) return false;
      if (!tensor.is_non_overlapping_and_dense() || tensor.sizes() != like.sizes()) return false;
      for (int64_t d = 0; d < tensor.dim(); d++)
        if (tensor.size(d) != 1 && tensor.stride(d) != like.stride(d)) return false;
    }
  }
  return true;
}

// A `cat` that casts copies its parts one by one.
size_t count_launches(const std::string& name, Arguments arguments) {
  if (name != "cat") return 1;
  auto parts = arguments[0].toTensorVector();
  auto dtype = arguments.back().isTensor() ? arguments.back().toTensor().dtype() : parts[0].dtype();
  for (const at::Tensor& part : parts)
    if (part.dtype() != dtype) return parts.size();
  return 1;
}

void check_arguments(const std::string& name, Arguments arguments) {
  auto demand = [&](bool holds, const char* what) {
    TORCH_CHECK(holds, "simulated GPU: CUDA refuses this ", name, ": ", what);
  };
  if (name == "_fused_adam_" || name == "_fused_adamw_" || name == "_fused_sgd_")
    demand(are_alike(arguments.slice(0, 2), false),
           "parameters and gradients need one dtype and the same dense layout");
  if (name == "_scaled_mm") {
    const at::Tensor &left = arguments[0].toTensor(), &right = arguments[1].toTensor();
    demand(left.stride(1) == 1 && right.stride(0) == 1, "it takes rows times columns");
    demand(right.size(0) % 16 == 0 && right.size(1) % 16 == 0,
           "the inner and the last size must be multiples of 16");
    for (const c10::IValue& operand : arguments.slice(0, 4))
      demand(operand.toTensor().numel() == 1 || (size_t)operand.toTensor().data_ptr() % 16 == 0,
             "matrices and row scales must start on 16 bytes");
  }
}
