// The device's operators. Each runs at once, as the CPU's kernel on the same bytes, and reports what it read and wrote.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include "device.h"

namespace simulated {

using at::Tensor;
using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;

const c10::DispatchKeySet ON_HOST(c10::DispatchKey::CPU);
const c10::DispatchKeySet ON_DEVICE(c10::DispatchKey::CUDA);

bool is_among(const std::string& name, std::initializer_list<const char*> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

// "mm" for aten::mm.
std::string short_name(const OperatorHandle& op) {
  const auto& name = op.schema().name();
  return name.substr(name.find("::") + 2);
}

// Applies `change` to each tensor in an argument or a result, which may be a list.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const auto& item : value.toListRef()) list.push_back(map_tensors(item, change));
  return list;
}

// The memory that an operator touches, as triples: address, bytes, and whether it is written.
struct Accesses {
  Numbers triples;

  // A strided tensor counts as all bytes from its first element to its last.
  void add(const Tensor& tensor, bool writes) {
    if (tensor.numel() == 0 || !tensor.has_storage()) return;
    int64_t span = 1;
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) span += (tensor.size(dim) - 1) * tensor.stride(dim);
    const int64_t offset = tensor.storage_offset() * tensor.itemsize();
    const int64_t size = span * tensor.itemsize();
    if (offset + size > static_cast<int64_t>(tensor.storage().nbytes())) {
      fail("illegal memory access: the tensor's storage was released");
    }
    triples.insert(triples.end(), {reinterpret_cast<int64_t>(tensor.storage().data()) + offset, size, writes});
  }

  void report_on(const Stream& stream, const char* kind, const std::string& name) const {
    Numbers numbers{key(stream)};
    numbers.insert(numbers.end(), triples.begin(), triples.end());
    report(kind, name, numbers);
  }
};

// While one exists, the CPU's kernels run on the device's behalf, and autograd does not see them.
struct InsideKernel {
  static inline thread_local int depth = 0;
  at::AutoDispatchBelowADInplaceOrView below_autograd;

  InsideKernel() { ++depth; }
  ~InsideKernel() { --depth; }
};

// A CPU tensor on the same bytes. It does not own them.
Tensor host_alias(const Tensor& tensor) {
  c10::DataPtr data(const_cast<void*>(tensor.storage().data()), at::kCPU);
  c10::Storage storage(
      c10::Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(data), c10::GetCPUAllocator(), true);
  auto alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), ON_HOST, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Tensor empty(
    c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
    std::optional<Device> device, std::optional<bool> pin, std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard there(device.value_or(Device(CUDA)));
  return at::detail::empty_generic(size, &device_allocator, ON_DEVICE, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(
    c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
    std::optional<Device> device, std::optional<bool> pin) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard there(device.value_or(Device(CUDA)));
  return at::detail::empty_strided_generic(size, stride, &device_allocator, ON_DEVICE, c10::dtype_or_default(dtype));
}

Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  if (target.numel() == 0) return target;
  InsideKernel inside;
  const Stream stream = current_stream((target.is_cuda() ? target : source).device().index());
  const std::string name = target.is_cpu() ? "copy to host" : source.is_cpu() ? "copy to device" : "copy";
  Accesses accesses;
  accesses.add(target, true);
  accesses.add(source, false);
  accesses.report_on(stream, "launch", name);
  (target.is_cuda() ? host_alias(target) : target).copy_(source.is_cuda() ? host_alias(source) : source);
  // CUDA ignores `non_blocking` in a copy to pageable memory.
  const bool to_pageable = target.is_cpu() && !is_pinned(target.storage().data());
  const bool involves_host = target.is_cpu() || source.is_cpu();
  if (to_pageable || (involves_host && !non_blocking)) report("synchronize_stream", name, {key(stream)});
  return target;
}

// One call of a CPU kernel on the device's tensors. They go in as host aliases, and the results come back.
class HostCall {
 public:
  const std::string name;
  std::optional<Device> device;
  Accesses accesses;

  HostCall(const OperatorHandle& op, Stack* stack) : name(short_name(op)), op_(op), stack_(stack) {}

  const std::vector<c10::Argument>& parameters() const { return op_.schema().arguments(); }
  IValue& argument(size_t index) { return torch::jit::peek(*stack_, index, parameters().size()); }
  Stream stream() const { return current_stream(device ? device->index() : -1); }

  Tensor lend(const Tensor& tensor, bool writes) {
    TORCH_CHECK(!device || *device == tensor.device(), "Expected all tensors to be on the same device, in ", name);
    device = tensor.device();
    accesses.add(tensor, writes);
    for (auto& [original, alias] : lent_) {
      if (original.is_same(tensor)) return alias;
    }
    return lent_.emplace_back(tensor, host_alias(tensor)).second;
  }

  void run() {
    op_.redispatchBoxed(ON_HOST, stack_);
    for (auto& [original, alias] : lent_) {
      if (alias.sizes() == original.sizes() && alias.storage().data() == original.storage().data()) continue;
      // The kernel has resized its `out=` argument.
      host_alias(original.resize_(alias.sizes())).copy_(alias);
      accesses.add(original, true);
    }
    for (auto result = stack_->end() - op_.schema().returns().size(); result != stack_->end(); ++result) {
      *result = map_tensors(*result, [this](const Tensor& tensor) { return to_device(tensor); });
    }
  }

 private:
  Tensor to_device(const Tensor& result) {
    for (auto& [original, alias] : lent_) {
      if (alias.is_same(result)) return original;
    }
    auto made = empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, stream().device(), {});
    if (made.numel() > 0) std::memcpy(made.data_ptr(), result.data_ptr(), made.storage().nbytes());
    accesses.add(made, true);
    return made;
  }

  InsideKernel inside_;
  const OperatorHandle& op_;
  Stack* stack_;
  std::vector<std::pair<Tensor, Tensor>> lent_;  // each tensor with its alias
};

// The host needs the result of these, or its size.
bool always_blocks_host(const std::string& name) {
  return is_among(
      name,
      {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_dim",
       "unique_consecutive"});
}

void run_operator(const OperatorHandle& op, Stack* stack) {
  HostCall call(op, stack);
  bool blocks_host = always_blocks_host(call.name);
  for (size_t index = 0; index < call.parameters().size(); ++index) {
    const auto& parameter = call.parameters()[index];
    const bool writes = parameter.alias_info() && parameter.alias_info()->isWrite();
    const bool is_index = parameter.name() == "indices" && is_among(call.name, {"index", "_index_put_impl_"});
    IValue& argument = call.argument(index);
    if (argument.isDevice()) {
      call.device = make_stream(argument.toDevice().index(), 0).device();
      argument = Device(at::kCPU);
    }
    argument = map_tensors(argument, [&](const Tensor& tensor) {
      if (tensor.is_cuda()) {
        blocks_host |= is_index && tensor.scalar_type() == at::kBool;  // a mask's entries must be counted
        return call.lend(tensor, writes);
      }
      // CUDA's kernels take a scalar from the host as it is, and indices through a blocking copy.
      TORCH_CHECK(
          !writes && (tensor.dim() == 0 || is_index), "Expected all tensors to be on the same device, but ", call.name,
          " has ", parameter.name(), " on ", tensor.device());
      blocks_host |= tensor.dim() > 0;
      return tensor;
    });
  }
  call.run();
  call.accesses.report_on(call.stream(), "launch", call.name);
  if (blocks_host) report("synchronize_stream", call.name, {key(call.stream())});
}

// Views and the like touch no data, so the CPU's kernel can take the device's tensor itself.
void run_metadata_operator(const OperatorHandle& op, Stack* stack) {
  c10::DeviceGuard there(torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor().device());
  op.redispatchBoxed(ON_HOST, stack);
}

bool is_pinned_tensor(const Tensor& tensor) {
  const bool is_plain = tensor.is_cpu() && tensor.has_storage() && !tensor.key_set().has(c10::DispatchKey::Python);
  return is_plain && is_pinned(tensor.storage().data());
}

// Sees every operator, and reports the host's own use of pinned memory, with which a copy under way may race.
std::unique_ptr<at::ObserverContext> observe_host(const at::RecordFunction& call) {
  if (InsideKernel::depth > 0) return nullptr;
  bool uses_pinned = false;
  bool uses_device = false;
  for (const auto& input : call.inputs()) {
    map_tensors(input, [&](const Tensor& tensor) {
      uses_pinned |= is_pinned_tensor(tensor);
      uses_device |= tensor.is_cuda();
      return tensor;
    });
  }
  if (!uses_pinned || uses_device || !call.operator_name()) return nullptr;
  const auto op = c10::Dispatcher::singleton().findOp(*call.operator_name());
  if (!op || call.inputs().size() != op->schema().arguments().size()) return nullptr;
  // An operator without a kernel of its own calls others, which are seen in their turn.
  const std::string name = short_name(*op);
  if (name == "set_" || !(name == "copy_" || op->hasKernelForDispatchKey(c10::DispatchKey::CPU))) return nullptr;
  Accesses accesses;
  for (size_t index = 0; index < call.inputs().size(); ++index) {
    const auto* alias = op->schema().arguments()[index].alias_info();
    if (alias && !alias->isWrite()) return nullptr;  // a view
    map_tensors(call.inputs()[index], [&](const Tensor& tensor) {
      if (is_pinned_tensor(tensor)) accesses.add(tensor, alias != nullptr);
      return tensor;
    });
  }
  report("host_access", name, accesses.triples);
  return nullptr;
}

}  // namespace simulated
