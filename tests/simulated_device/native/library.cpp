// Registers the device with torch. It is one translation unit, since torch's headers take most of the time to compile.
#include <ATen/native/Resize.h>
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

// Every operator that has a kernel for the CPU gets one for the device.
void register_operators() {
  using torch::CppFunction;
  // Never destroyed: a library's kernels go with it.
  auto* aten = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  auto* c10d = new torch::Library(torch::Library::IMPL, "c10d", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  aten->impl("empty.memory_format", empty);
  aten->impl("empty_strided", empty_strided);
  aten->impl("copy_", copy);
  aten->impl("record_stream", [](Tensor& tensor, Stream stream) { record_stream(tensor.storage().data_ptr(), stream); });
  for (const auto& op_name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findOp(op_name);
    if (!op || !op->hasSchema() || !op->hasKernelForDispatchKey(c10::DispatchKey::CPU)) continue;
    const std::string name = c10::toString(op_name);
    if (name.starts_with("c10d::")) {
      c10d->impl(name.c_str(), CppFunction::makeFromBoxedFunction<run_collective>());
    } else if (!name.starts_with("aten::") || op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) {
      continue;
    } else if (touches_no_data(*op)) {
      aten->impl(name.c_str(), CppFunction::makeFromBoxedFunction<run_metadata_operator>());
    } else {
      aten->impl(name.c_str(), CppFunction::makeFromBoxedFunction<run_operator>());
    }
  }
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
