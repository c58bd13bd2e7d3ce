/* RC_PUBLIC marks what the shared library exports, and RC_PRIVATE hides a member of an exported
 * class. This header must compile as C as well as C++. */
#pragma once

#define RC_PUBLIC __attribute__((visibility("default")))
#define RC_PRIVATE __attribute__((visibility("hidden")))
