// The device type "cuda" without a GPU: its memory, streams and events.
// Nothing is judged here. Each allocation, dependency and wait is reported to checker.py.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/Allocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>
#include <map>
#include <mutex>

namespace simulated {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;
using Numbers = std::vector<int64_t>;
// Calls the checker's method `kind` with a text and some numbers.
using Listener = int64_t (*)(const char* kind, const char* text, const int64_t* numbers, int count);

constexpr auto CUDA = c10::DeviceType::CUDA;
constexpr int MOST_DEVICES = 8;
constexpr int64_t PINNED = -1;  // stands in for the stream of a block of pinned host memory

Listener listener = nullptr;
DeviceIndex device_count = 0;
std::atomic<int64_t> last_id{0};  // of streams and events

// As in CUDA, a new thread starts on device 0 and on the default stream.
thread_local DeviceIndex current_device = 0;
thread_local c10::StreamId current_stream_ids[MOST_DEVICES] = {};

// These are never destroyed, because tensors are still freed while the process exits.
auto& mutex = *new std::mutex;
auto& unreported_frees = *new Numbers;
auto& pinned_blocks = *new std::map<int64_t, int64_t>;  // from start to end

// Memory is freed on any thread, even inside Python's garbage collector, where the checker must not run. So frees are
// reported just before the next event, and only then may their addresses be used again.
void report_frees() {
  Numbers addresses;
  {
    std::lock_guard held(mutex);
    addresses.swap(unreported_frees);
  }
  if (listener && !addresses.empty()) listener("free", "", addresses.data(), addresses.size());
  for (auto address : addresses) std::free(reinterpret_cast<void*>(address));
}

int64_t report(const char* kind, const std::string& text, const Numbers& numbers = {}) {
  report_frees();
  return listener ? listener(kind, text.c_str(), numbers.data(), numbers.size()) : 1;
}

// Reported as well as raised, so that the run fails even if its code catches the error.
[[noreturn]] void fail(const std::string& message) {
  report("fault", message);
  TORCH_CHECK(false, message);
}

DeviceIndex index_or_current(DeviceIndex index) {
  return index < 0 ? current_device : index;
}

Stream make_stream(DeviceIndex index, c10::StreamId id) {
  return Stream(Stream::UNSAFE, Device(CUDA, index_or_current(index)), id);
}

Stream current_stream(DeviceIndex index = -1) {
  return make_stream(index, current_stream_ids[index_or_current(index)]);
}

// The checker's name for a stream. The id alone would not do: every device's default stream has id 0.
int64_t key(const Stream& stream) {
  return stream.id() * MOST_DEVICES + stream.device_index();
}

bool is_pinned(const void* data) {
  const auto address = reinterpret_cast<int64_t>(data);
  std::lock_guard held(mutex);
  auto next = pinned_blocks.upper_bound(address);
  return next != pinned_blocks.begin() && address < std::prev(next)->second;
}

// Gives host memory in which every bit is set. That is NaN in each float dtype, so reading it before writing it shows.
struct Allocator : c10::Allocator {
  static constexpr size_t ALIGNMENT = 512;  // as in torch's CUDA allocator
  const bool pinned;

  explicit Allocator(bool pinned) : pinned(pinned) {}

  c10::DataPtr allocate(size_t size) override {
    const Device device = pinned ? Device(at::kCPU) : Device(CUDA, current_device);
    if (size == 0) return {nullptr, device};
    void* data = std::aligned_alloc(ALIGNMENT, (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT);
    TORCH_CHECK_WITH(OutOfMemoryError, data, "The simulated device has no room for ", size, " bytes");
    std::memset(data, 0xFF, size);
    const auto address = reinterpret_cast<int64_t>(data);
    if (pinned) {
      std::lock_guard held(mutex);
      pinned_blocks[address] = address + size;
    }
    report("allocate", "", {address, static_cast<int64_t>(size), pinned ? PINNED : key(current_stream())});
    return {data, data, release, device};
  }

  static void release(void* data) {
    std::lock_guard held(mutex);
    pinned_blocks.erase(reinterpret_cast<int64_t>(data));
    unreported_frees.push_back(reinterpret_cast<int64_t>(data));
  }

  void copy_data(void* target, const void* source, size_t size) const override {
    std::memcpy(target, source, size);
  }
};

Allocator device_allocator(false);
Allocator pinned_allocator(true);

struct Event {
  const int64_t id = ++last_id;
  std::chrono::steady_clock::time_point time;

  void record(const Stream& stream) {
    time = std::chrono::steady_clock::now();
    report("record", "", {id, key(stream)});
  }
  void hold_up(const Stream& stream) const { report("wait", "", {id, key(stream)}); }
  bool query() const { return report("query", "", {id}); }
  void synchronize() const { report("synchronize_event", "event", {id}); }
};

void record_stream(const c10::DataPtr& data, const Stream& stream) {
  // torch's allocator too ignores memory that is not its own, such as a slice of a storage.
  if (data.get_deleter() != Allocator::release) return;
  report("record_stream", "", {reinterpret_cast<int64_t>(data.get()), key(stream)});
}

// What torch.accelerator, torch.Stream, torch.Event and autograd call. An event is null until it is first recorded.
struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return CUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return Device(CUDA, current_device); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = index_or_current(device.index()); }

  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }

  Device exchangeDevice(Device device) const override {
    const Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return current_stream(device.index()); }
  Stream getDefaultStream(Device device) const override { return make_stream(device.index(), 0); }
  Stream getNewStream(Device device, int) const override { return make_stream(device.index(), ++last_id); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }

  Stream exchangeStream(Stream stream) const override {
    const Stream before = current_stream(stream.device_index());
    current_stream_ids[stream.device_index()] = stream.id();
    return before;
  }

  bool queryStream(const Stream& stream) const override { return report("query_stream", "", {key(stream)}); }
  void synchronizeStream(const Stream& stream) const override { report("synchronize_stream", "stream", {key(stream)}); }
  void synchronizeDevice(DeviceIndex) const override { report("synchronize_device", "device"); }

  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    record_stream(data, stream);
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Event;
    static_cast<Event*>(*event)->record(stream);
  }

  void block(void* event, const Stream& stream) const override {
    if (event) static_cast<Event*>(event)->hold_up(stream);
  }

  void synchronizeEvent(void* event) const override {
    if (event) static_cast<Event*>(event)->synchronize();
  }

  bool queryEvent(void* event) const override { return !event || static_cast<Event*>(event)->query(); }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }

  // The host's time, which says nothing about a GPU's.
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    const auto elapsed = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
};

Guard guard;

// How the rest of torch learns that CUDA is there.
struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count; }
  int getNumGPUs() const override { return device_count; }
  DeviceIndex current_device() const override { return simulated::current_device; }
  DeviceIndex getCurrentDevice() const override { return simulated::current_device; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
};

}  // namespace simulated
