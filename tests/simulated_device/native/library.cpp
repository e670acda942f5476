// Registers the device with torch. It is one translation unit, since torch's headers take most of the time to compile.
#include <ATen/native/Resize.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>

#include "collectives.h"
#include "device.h"
#include "operators.h"

namespace simulated {

bool touches_no_data(const OperatorHandle& op) {
  const auto& results = op.schema().returns();
  const bool is_view = !results.empty() && results[0].alias_info() && !results[0].alias_info()->isWrite();
  return is_view || is_among(short_name(op), {"set_", "resize_", "is_set_to"});
}

// The key of the kernel that serves every device without one of its own, if the operator has such a kernel.
std::optional<c10::DispatchKey> generic_key(const OperatorHandle& op) {
  using Key = c10::DispatchKey;
  const auto keys = {
      Key::CompositeExplicitAutogradNonFunctional, Key::CompositeExplicitAutograd, Key::CompositeImplicitAutograd};
  for (auto key : keys) {
    if (op.hasKernelForDispatchKey(key)) return key;
  }
  return std::nullopt;
}

// In a CUDA build of torch, takes the place of a real kernel that has no counterpart for the CPU.
void run_generic_operator(const OperatorHandle& op, Stack* stack) {
  const auto key = generic_key(op);
  TORCH_CHECK_NOT_IMPLEMENTED(key, "The simulated device has no ", op.schema().name());
  op.callBoxedForDispatchKey(*key, *stack);
}

// Every operator that has a kernel for the CPU gets one for the device. A later kernel replaces an earlier one.
void register_operators() {
  using torch::CppFunction;
  // Never destroyed: a library's kernels go with it.
  auto* aten = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  auto* c10d = new torch::Library(torch::Library::IMPL, "c10d", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  for (const auto& op_name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findOp(op_name);
    if (!op || !op->hasSchema()) continue;
    const std::string name = c10::toString(op_name);
    const bool has_cpu_kernel = op->hasKernelForDispatchKey(c10::DispatchKey::CPU);
    if (name.starts_with("c10d::") && has_cpu_kernel) {
      c10d->impl(name.c_str(), CppFunction::makeFromBoxedFunction<run_collective>());
    } else if (!name.starts_with("aten::")) {
      continue;
    } else if (has_cpu_kernel && touches_no_data(*op)) {
      aten->impl(name.c_str(), CppFunction::makeFromBoxedFunction<run_metadata_operator>());
    } else if (has_cpu_kernel) {
      aten->impl(name.c_str(), CppFunction::makeFromBoxedFunction<run_operator>());
    } else if (op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) {
      aten->impl(name.c_str(), CppFunction::makeFromBoxedFunction<run_generic_operator>());
    }
  }
  aten->impl("empty.memory_format", empty);
  aten->impl("empty_strided", empty_strided);
  aten->impl("copy_", copy);
  aten->impl("record_stream", [](Tensor& tensor, Stream stream) { record_stream(tensor.storage().data_ptr(), stream); });
}

// torch warns that its own kernels for CUDA's collectives are replaced.
struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

extern "C" {

void install(int devices) {
  device_count = devices;
  // torch has made its own hooks by now, which say that there is no CUDA, and it never looks for others. Ours have the
  // same size, so they can take that place in memory.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks();
  c10::impl::registerDeviceGuard(CUDA, &guard);
  c10::SetAllocator(CUDA, &device_allocator);
  IgnoreWarnings ignore;
  c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
  // DDP in a CUDA build would time its steps with real events.
  const auto no_timer = [](Device) { return std::unique_ptr<c10d::Timer>(); };
  c10d::TimerRegistry()->Register(CUDA, no_timer, c10::REGISTRY_PREFERRED);
  register_operators();
  at::addGlobalCallback(at::RecordFunctionCallback(observe_host).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
}

void set_listener(Listener given) {
  listener = given;
}

void flush_frees() {
  report_frees();
}

int64_t current_stream_key() {
  return key(current_stream());
}

void resize_storage(c10::StorageImpl* storage, int64_t size) {
  c10::DeviceGuard there(storage->device());
  at::native::resize_bytes_cpu(storage, size);  // in spite of its name, it uses the storage's own allocator
}

}  // extern "C"
}  // namespace simulated
