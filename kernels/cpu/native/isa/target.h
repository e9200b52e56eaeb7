/* The functions between BEGIN_TARGET and END_TARGET may use instructions that the rest of the library must not. */
#pragma once
#include <math.h> /* a system header's own functions must stay outside */
#include <string.h>

#define PRAGMA(...) _Pragma(#__VA_ARGS__)
#if defined(__clang__)
#define BEGIN_TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC target(features))
#define END_TARGET
#endif
