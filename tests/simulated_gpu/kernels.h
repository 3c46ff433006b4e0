// Replaces every CUDA kernel by the CPU's, and tells Python which bytes each one touches.

#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include "device.h"
#include "rules.h"

using at::Tensor, c10::DispatchKey, c10::IValue, c10::OperatorHandle, torch::jit::Stack;

namespace at::native {
TORCH_API void resize_bytes_cpu(c10::StorageImpl* storage, size_t size);
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

bool is_view(const c10::FunctionSchema& schema) {
  const auto& results = schema.returns();
  return !results.empty() && results[0].alias_info() && !is_written(results[0]);
}

// `value` with `change` applied to each tensor in it.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map_tensors(item, change));
  return list;
}

// Adds the first byte, the end, whether they are written, and whether there are no gaps between.
void add_span(Numbers& spans, const Tensor& tensor, bool written) {
  if (!tensor.numel() || tensor._is_zerotensor()) return;
  int64_t size = tensor.itemsize(), start = tensor.storage_offset() * size, end = start + size;
  for (int64_t d = 0; d < tensor.dim(); d++) end += (tensor.size(d) - 1) * tensor.stride(d) * size;
  auto base = (int64_t)tensor.storage().data();
  TORCH_CHECK(end <= (int64_t)tensor.storage().nbytes(),
              "simulated GPU: illegal memory access: the tensor's storage has been released");
  spans.insert(spans.end(),
               {base + start, base + end, written, tensor.is_non_overlapping_and_dense()});
}

Tensor shaped_like(const Tensor& like, c10::Storage storage, DispatchKey key) {
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                           c10::DispatchKeySet(key), like.dtype());
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  impl->_set_conj(like.is_conj());
  impl->_set_neg(like.is_neg());
  if (like._is_zerotensor()) tensor._set_zero(true);
  return tensor;
}

// CPU tensors over the memory of one call's device tensors.
struct Aliases {
  std::vector<std::pair<Tensor, Tensor>> tensors;
  std::unordered_map<c10::StorageImpl*, c10::Storage> on_host, on_device;

  Tensor to_host(const Tensor& tensor) {
    if (!tensor.is_cuda()) return tensor;
    for (auto& [original, alias] : tensors)
      if (original.is_same(tensor)) return alias;
    const auto& storage = tensor.storage();
    auto& alias = on_host[storage.unsafeGetStorageImpl()];
    if (!alias) {
      c10::DataPtr data(const_cast<void*>(storage.data()), c10::kCPU);
      alias = c10::Storage({}, storage.nbytes(), std::move(data), c10::GetCPUAllocator(), true);
      on_device[alias.unsafeGetStorageImpl()] = storage;
    }
    return tensors.emplace_back(tensor, shaped_like(tensor, alias, DispatchKey::CPU)).second;
  }

  // A kernel may resize the tensors that it is given for its results.
  void take_resizes() {
    for (auto& [original, alias] : tensors) {
      const auto &from = alias.storage(), &to = original.storage();
      if (from.data() != to.data()) {
        at::native::resize_bytes_cpu(to.unsafeGetStorageImpl(), from.nbytes());
        std::memcpy(to.mutable_data(), from.data(), from.nbytes());
      }
      if (alias.sizes() != original.sizes() || alias.strides() != original.strides())
        original.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides());
    }
  }

  Tensor to_device(const Tensor& result, Numbers& spans) {
    for (auto& [original, alias] : tensors)
      if (alias.is_same(result)) return original;
    const auto& storage = result.storage();
    auto& moved = on_device[storage.unsafeGetStorageImpl()];
    if (!moved) {
      moved = c10::Storage({}, storage.nbytes(), device_allocator, true);
      if (storage.data()) std::memcpy(moved.mutable_data(), storage.data(), storage.nbytes());
    }
    Tensor tensor = shaped_like(result, moved, DispatchKey::CUDA);
    add_span(spans, tensor, true);
    return tensor;
  }
};

// Autograd, autocast and modes have seen the call already.
void call_on_host(const OperatorHandle& op, Stack& stack) {
  c10::DispatchKeySet above(
      {DispatchKey::ADInplaceOrView, DispatchKey::Python, DispatchKey::PythonTLSSnapshot});
  c10::impl::ForceDispatchKeyGuard keys(
      c10::default_included_set, c10::default_excluded_set | c10::autograd_dispatch_keyset | above);
  at::DisableRecordFunctionGuard unobserved;
  op.callBoxed(stack);
}

// Lends the CPU's default generator the state of the device's, as not every operation takes one.
struct Randomness {
  c10::GeneratorImpl *host = at::detail::getDefaultCPUGenerator().unsafeGetGeneratorImpl(), *device;

  explicit Randomness(const at::Generator& generator) : device(generator.unsafeGetGeneratorImpl()) {
    swap();
  }
  ~Randomness() { swap(); }
  void swap() {
    auto state = host->get_state();
    host->set_state(*device->get_state());
    device->set_state(*state);
  }
};

void launch(const OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  const std::string name = schema.name().substr(schema.name().find("::") + 2);
  const size_t first = stack->size() - schema.arguments().size();
  auto arguments = torch::jit::last(*stack, schema.arguments().size());
  const bool is_foreach = name.starts_with("_foreach_");
  if (is_foreach && !are_alike(arguments, name == "_foreach_copy_"))
    return op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);

  Aliases aliases;
  Stack call;
  std::optional<Device> device;
  std::optional<at::Generator> generator;
  std::vector<std::pair<Tensor, bool>> used;
  bool blocks = op.hasTag(at::Tag::data_dependent_output) ||
                (op.hasTag(at::Tag::dynamic_output_shape) && name != "index");
  auto meet = [&](Device other) {
    TORCH_CHECK(!device || *device == other, "simulated GPU: mixed devices: ", name,
                " got tensors on ", *device, " and ", other);
    device = other;
  };
  for (size_t i = 0; i < arguments.size(); i++) {
    const auto& formal = schema.arguments()[i];
    const IValue& value = arguments[i];
    if (value.isDevice()) {
      meet(resolved(value.toDevice()));
      call.emplace_back(Device(c10::kCPU));
    } else if (value.isGenerator()) {
      generator = value.toGenerator();
      TORCH_CHECK(generator->device().is_cuda(), "simulated GPU: mixed devices: ", name,
                  " got a generator on ", generator->device());
      call.emplace_back();
    } else {
      const bool indexes = value.isList() && formal.name() == "indices";
      const bool takes_numbers = formal.name() == "lr" || formal.name() == "scalars" ||
                                 !(value.isList() || name.starts_with("_fused_") ||
                                   name.starts_with("_amp_") || name.starts_with("_scaled_mm"));
      call.push_back(map_tensors(value, [&](const Tensor& tensor) {
        // Indices on the host are uploaded, and a mask's length must come down.
        if (indexes) blocks |= tensor.is_cpu() || (name == "index" && tensor.itemsize() == 1);
        const bool is_number = takes_numbers && !is_written(formal) &&
                               (tensor.dim() == 0 || formal.name() == "scalars");
        if (tensor.is_cuda() || !(indexes || is_number)) meet(tensor.device());
        if (tensor.is_cuda()) used.emplace_back(tensor, is_written(formal));
        return aliases.to_host(tensor);
      }));
    }
  }
  check_arguments(name, arguments);
  const size_t launches = count_launches(name, arguments);
  c10::DeviceGuard guard(device.value_or(Device(c10::kCUDA, current_device)));
  Numbers spans = {number(stream_of(guard.current_device()))};
  for (auto& [tensor, written] : used)
    if (!written) add_span(spans, tensor, false);
  {
    std::optional<Randomness> randomness;
    if (op.hasTag(at::Tag::nondeterministic_seeded))
      randomness.emplace(generator ? *generator : Hooks().getDefaultGenerator(-1));
    call_on_host(op, call);
  }
  aliases.take_resizes();
  for (auto& [tensor, written] : used) {
    if (written) add_span(spans, tensor, true);
    if (written && is_foreach) tensor.unsafeGetTensorImpl()->bump_version();
  }
  stack->resize(first);
  for (const IValue& result : call)
    stack->push_back(
        map_tensors(result, [&](const Tensor& made) { return aliases.to_device(made, spans); }));
  if (spans.size() == 1) return;
  const bool is_item = name == "_local_scalar_dense";
  for (size_t i = 0; i < launches; i++) tell(is_item ? "download_number" : "launch", spans, name);
  if (blocks) tell("synchronize_stream", {spans[0]}, is_item ? "item" : name);
}

void copy(const OperatorHandle& op, Stack* stack) {
  auto arguments = torch::jit::last(*stack, 3);
  Tensor to = arguments[0].toTensor(), from = arguments[1].toTensor();
  const bool non_blocking = arguments[2].toBool();
  torch::jit::drop(*stack, 2);
  if (to.is_same(from) || !to.numel()) return;
  Numbers spans;
  add_span(spans, to, true);
  add_span(spans, from, false);
  Aliases aliases;
  Stack call = {aliases.to_host(to), aliases.to_host(from), false};
  const Tensor& on_device = from.is_cuda() ? from : to;
  const int64_t stream = number(stream_of(on_device.device()));
  if (to.is_cuda() == from.is_cuda() || from._is_zerotensor()) {
    call_on_host(op, call);
    if (!to.is_cuda()) return;
    // A copy between two GPUs is ordered with the current streams of both.
    const int64_t peer = number(stream_of(to.device()));
    spans.insert(spans.begin(), stream);
    if (peer != stream) tell("wait_stream", {stream, peer});
    tell("launch", spans, "copy_");
    if (peer != stream) tell("wait_stream", {peer, stream});
    return;
  }
  // CUDA stages a host tensor that needs converting in pageable memory.
  const bool is_direct = to.dtype() == from.dtype() && to.sizes() == from.sizes() &&
                         (to.is_cuda() ? from : to).is_non_overlapping_and_dense();
  spans.insert(spans.begin(), {stream, to.is_cuda(), non_blocking, is_direct});
  tell("begin_transfer", spans);
  call_on_host(op, call);
  tell("end_transfer", spans, c10::toString(on_device.scalar_type()));
}

void empty(const OperatorHandle& op, Stack* stack) {
  const bool is_strided = op.schema().name() == "aten::empty_strided";
  auto a = torch::jit::pop(*stack, 6);
  auto dtype = c10::dtype_or_default(a[1 + is_strided].toOptional<c10::ScalarType>());
  c10::DeviceGuard guard(resolved(a[3 + is_strided].toDevice()));
  TORCH_CHECK(!a[4 + is_strided].toOptional<bool>().value_or(false),
              "Only dense CPU tensors can be pinned");
  c10::DispatchKeySet keys(DispatchKey::CUDA);
  auto sizes = a[0].toIntVector();
  stack->emplace_back(Tensor(
      is_strided ? at::detail::empty_strided_generic(sizes, a[1].toIntVector(), device_allocator,
                                                     keys, dtype)
                 : at::detail::empty_generic(sizes, device_allocator, keys, dtype,
                                             a[5].toOptional<c10::MemoryFormat>())));
}

// These CPU kernels change only metadata, and take any new memory from the storage's allocator.
void reshape(const OperatorHandle& op, Stack* stack) {
  const IValue& self = torch::jit::peek(*stack, 0, op.schema().arguments().size());
  c10::DeviceGuard guard(self.toTensor().device());
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

void clear(const OperatorHandle&, Stack* stack) {
  const Tensor& tensor = stack->back().toTensor();
  c10::DeviceGuard guard(tensor.device());
  tensor.set_(c10::Storage({}, 0, device_allocator, true), 0, {0}, {});
}

void record_stream(const OperatorHandle&, Stack* stack) {
  auto a = torch::jit::pop(*stack, 2);
  Runtime().recordDataPtrOnStream(a[0].toTensor().storage().data_ptr(), a[1].toStream());
}

// Reports what the CPU's own kernels touch, while copies may be using pinned memory.
std::unique_ptr<at::ObserverContext> observe_host(const at::RecordFunction& call) {
  auto name = call.operator_name();
  auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (!op || is_view(op->schema()) || op->hasTag(at::Tag::inplace_view)) return nullptr;
  if (!op->hasKernelForDispatchKey(DispatchKey::CPU) && name->name != "aten::copy_") return nullptr;
  const auto& formals = op->schema().arguments();
  if (call.inputs().size() != formals.size()) return nullptr;
  Numbers spans;
  bool on_host = true;
  for (size_t i = 0; i < formals.size(); i++)
    map_tensors(call.inputs()[i], [&](const Tensor& tensor) {
      on_host &= tensor.is_cpu() && tensor.has_storage();
      on_host &= !tensor.key_set().has(DispatchKey::Python);
      if (on_host) add_span(spans, tensor, is_written(formals[i]));
      return tensor;
    });
  if (on_host && !spans.empty()) tell("touch_on_host", spans, name->name);
  return nullptr;
}

template <void (*kernel)(const OperatorHandle&, Stack*)>
void replace(const c10::OperatorName& name) {
  new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerImpl(
      name, DispatchKey::CUDA, c10::KernelFunction::makeFromBoxedFunction<kernel>(), {}, nullptr,
      "simulated GPU"));
}

// The CPU's counterparts of what cuDNN and flash attention do in one launch.
bool is_borrowed(const std::string& name) {
  return name == "convolution" || name == "convolution_backward" ||
         name.starts_with("_scaled_dot_product_flash_attention_for_cpu");
}

void replace_kernels() {
  // The dispatcher warns of the first kernel that is replaced.
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    const std::string base = name.name.substr(6);
    if (base == "copy_") replace<copy>(name);
    else if (is_borrowed(base)) replace<launch>(name);
    else if (!op->hasKernelForDispatchKey(DispatchKey::CUDA) || is_view(op->schema())) continue;
    else if (base == "is_set_to" || base == "_efficientzerotensor") continue;
    else if (base == "empty" || base == "empty_strided") replace<empty>(name);
    else if (base == "set_" && name.overload_name.empty()) replace<clear>(name);
    else if (base == "set_" || base == "resize_") replace<reshape>(name);
    else if (base == "record_stream") replace<record_stream>(name);
    else replace<launch>(name);
  }
}
