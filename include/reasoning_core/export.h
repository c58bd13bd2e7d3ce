/* What the shared library exports. This header is C as well as C++. */
#pragma once

#define RC_PUBLIC __attribute__((visibility("default")))
#define RC_PRIVATE __attribute__((visibility("hidden")))
