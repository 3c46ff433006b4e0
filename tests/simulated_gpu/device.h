// What PyTorch asks of a CUDA runtime: devices, streams, events, allocators and generators.
// Memory is the host's. What happens before what is Python's business, so this only tells it.

#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/Registry.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include <cstring>
#include <mutex>

using c10::Device, c10::DeviceIndex, c10::Stream;
using Numbers = std::vector<int64_t>;

constexpr int MAX_DEVICES = 64;
// As floats these bytes are NaN, so that reading what nothing has written shows.
constexpr int GARBAGE = 0xFF;

int64_t (*python)(const char* function, const char* text, const int64_t* numbers, int64_t count);
int device_count;
thread_local std::string error;
thread_local DeviceIndex current_device = 0;
thread_local c10::StreamId current_streams[MAX_DEVICES];

// Calls a function of driver.py.
int64_t tell(const char* function, const Numbers& numbers, const std::string& text = "") {
  int64_t answer = python(function, text.c_str(), numbers.data(), numbers.size());
  if (answer < 0) throw std::runtime_error(error);
  return answer;
}

// Destructors run at any time, even after Python has ended, so Python fetches what they drop.
std::mutex& dropped_lock = *new std::mutex;
Numbers& dropped = *new Numbers;

void drop(int64_t address_or_negated_event) {
  std::lock_guard guard(dropped_lock);
  dropped.push_back(address_or_negated_event);
}

Device resolved(Device device) {
  Device known(c10::kCUDA, device.has_index() ? device.index() : current_device);
  TORCH_CHECK(known.index() < device_count, "CUDA error: invalid device ordinal");
  return known;
}

// Every device's default stream has the id 0, so Python knows those by negative numbers.
int64_t number(const Stream& stream) {
  return stream.id() ? stream.id() : -1 - stream.device_index();
}

Stream stream_of(Device device) {
  device = resolved(device);
  return Stream(Stream::UNSAFE, device, current_streams[device.index()]);
}

struct Runtime final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return Device(c10::kCUDA, current_device); }
  void setDevice(Device device) const override { current_device = resolved(device).index(); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device old = getDevice();
    setDevice(device);
    return old;
  }

  Stream getStream(Device device) const override { return stream_of(device); }
  Stream getDefaultStream(Device device) const override {
    return Stream(Stream::DEFAULT, resolved(device));
  }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<c10::StreamId> count = 0;
    return Stream(Stream::UNSAFE, resolved(device), ++count);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }
  Stream exchangeStream(Stream stream) const override {
    Stream old = stream_of(stream.device());
    current_streams[old.device_index()] = stream.id();
    return old;
  }
  void waitStream(const Stream& waiter, const Stream& source) const override {
    tell("wait_stream", {number(waiter), number(source)});
  }
  bool queryStream(const Stream& stream) const override {
    return tell("query_stream", {number(stream)});
  }
  void synchronizeStream(const Stream& stream) const override {
    tell("synchronize_stream", {number(stream)}, "Stream.synchronize");
  }
  void synchronizeDevice(DeviceIndex) const override { tell("synchronize_device", {}); }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    static std::atomic<int64_t> count = 0;
    if (!*event) *event = (void*)++count;
    tell("record_event", {(int64_t)*event, number(stream)});
  }
  void block(void* event, const Stream& stream) const override {
    if (event) tell("wait_event", {(int64_t)event, number(stream)});
  }
  bool queryEvent(void* event) const override {
    return !event || tell("query_event", {(int64_t)event});
  }
  void synchronizeEvent(void* event) const override {
    if (event) tell("synchronize_event", {(int64_t)event});
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    return tell("microseconds_between", {(int64_t)start, (int64_t)end}) / 1e3;
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    if (event) drop(-(int64_t)event);
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    tell("record_stream", {(int64_t)data.get(), number(stream)});
  }
};

struct Allocator final : c10::Allocator {
  bool pinned;
  explicit Allocator(bool pinned) : pinned(pinned) {}

  c10::DataPtr allocate(size_t size) override {
    Device device = pinned ? Device(c10::kCPU) : Device(c10::kCUDA, current_device);
    if (!size) return {nullptr, device};
    void* data = nullptr;
    TORCH_CHECK(!posix_memalign(&data, 512, size), "the host has no memory left to simulate with");
    std::memset(data, GARBAGE, size);
    if (pinned) {
      tell("allocate_pinned", {(int64_t)data, (int64_t)size});
    } else {
      tell("allocate", {(int64_t)data, (int64_t)size, number(stream_of(device))});
    }
    return {data, data, [](void* freed) { drop((int64_t)freed); }, device};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
};

Allocator* device_allocator = new Allocator(false);
Allocator* pinned_allocator = new Allocator(true);

// A CPU generator that claims a device.
struct Generator final : c10::GeneratorImpl {
  at::Generator inner = at::detail::createCPUGenerator();
  explicit Generator(DeviceIndex index)
      : GeneratorImpl(resolved(Device(c10::kCUDA, index)),
                      c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  c10::GeneratorImpl* impl() const { return inner.unsafeGetGeneratorImpl(); }
  void set_current_seed(uint64_t seed) override { impl()->set_current_seed(seed); }
  uint64_t current_seed() const override { return impl()->current_seed(); }
  uint64_t seed() override { return impl()->seed(); }
  void set_offset(uint64_t offset) override { impl()->set_offset(offset); }
  uint64_t get_offset() const override { return impl()->get_offset(); }
  void set_state(const c10::TensorImpl& state) override { impl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return impl()->get_state(); }
  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    copy->inner = inner.clone();
    return copy;
  }
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return device_count; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex current_device() const override { return ::current_device; }
  DeviceIndex getCurrentDevice() const override { return ::current_device; }
  Device getDeviceFromPtr(void*) const override { return Device(c10::kCUDA, ::current_device); }
  bool isPinnedPtr(const void* data) const override { return tell("is_pinned", {(int64_t)data}); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator; }
  c10::Allocator* getCUDADeviceAllocator() const override { return device_allocator; }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<Generator>(index);
  }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    static auto* generators = new at::Generator[MAX_DEVICES];
    auto& generator = generators[resolved(Device(c10::kCUDA, index)).index()];
    if (!generator.defined()) generator = getNewGenerator(index);
    return generator;
  }
};

// DDP's own timer would call CUDA.
struct Timer final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

void replace_runtime() {
  c10d::TimerRegistry()->Register(
      c10::kCUDA, [](Device) { return std::make_unique<Timer>(); }, c10::REGISTRY_PREFERRED);
  c10::impl::device_guard_impl_registry[(size_t)c10::kCUDA] = new Runtime;
  c10::SetAllocator(c10::kCUDA, device_allocator, 255);
  // PyTorch made its hooks at import and has no setter. Neither class has fields, so ours fit.
  static_assert(sizeof(Hooks) == sizeof(void*));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}
