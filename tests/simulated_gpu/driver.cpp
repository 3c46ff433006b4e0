// The native half of the simulation, as driver.py calls it.

#include "device.h"
#include "kernels.h"

extern "C" {

void install(decltype(python) callback, int64_t devices) {
  python = callback;
  device_count = devices;
  replace_runtime();
  replace_kernels();
}

void set_error(const char* message) { error = message; }

// What `drop` was given, in order, and then 0.
int64_t next_dropped() {
  std::lock_guard guard(dropped_lock);
  if (dropped.empty()) return 0;
  int64_t next = dropped.front();
  dropped.erase(dropped.begin());
  return next;
}

void release(void* data) { free(data); }

void resize_storage(c10::StorageImpl* storage, int64_t size) {
  c10::DeviceGuard guard(storage->device());
  at::native::resize_bytes_cpu(storage, size);
}

void watch_host(int64_t on) {
  static auto handle = at::addGlobalCallback(at::RecordFunctionCallback(observe_host)
                                                 .needsInputs(true)
                                                 .scopes({at::RecordScope::FUNCTION}));
  on ? at::reenableCallback(handle) : at::disableCallback(handle);
}
}
