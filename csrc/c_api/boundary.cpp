#include "c_api/boundary.h"

#include <array>
#include <cstdio>
#include <new>

namespace reasoning_core::c_api {
namespace {

// The message is kept in a fixed array, so that reporting an error cannot itself fail to allocate.
thread_local std::array<char, 2048> last_error{};

rc_status report(rc_status status, const char* message) {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return status;
}

rc_status status_of(ErrorCode code) {
  switch (code) {
    case ErrorCode::kArgument:
      return RC_ERROR_ARGUMENT;
    case ErrorCode::kNotFound:
      return RC_ERROR_NOT_FOUND;
    case ErrorCode::kModel:
      return RC_ERROR_MODEL;
    case ErrorCode::kCapacity:
      return RC_ERROR_CAPACITY;
    case ErrorCode::kState:
      return RC_ERROR_STATE;
    case ErrorCode::kBusy:
      return RC_ERROR_BUSY;
    case ErrorCode::kQuota:
      return RC_ERROR_QUOTA;
    case ErrorCode::kStorage:
      return RC_ERROR_STORAGE;
    case ErrorCode::kDevice:
      return RC_ERROR_DEVICE;
    case ErrorCode::kInternal:
      break;
  }
  return RC_ERROR_INTERNAL;
}

}  // namespace

rc_status current_status() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return report(status_of(error.code()), error.what());
  } catch (const std::bad_alloc&) {
    return report(RC_ERROR_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return report(RC_ERROR_INTERNAL, error.what());
  } catch (...) {
    return report(RC_ERROR_INTERNAL, "a callback threw an exception");
  }
}

}  // namespace reasoning_core::c_api

const char* rc_last_error() { return reasoning_core::c_api::last_error.data(); }

const char* rc_version() { return RC_VERSION; }
