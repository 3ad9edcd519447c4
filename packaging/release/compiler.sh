#!/bin/bash
# shellcheck disable=SC2154
# Selects conda-forge's compiler for glibc 2.28, given $cache and $architecture.
triple=$architecture-conda-linux-gnu
PATH=$PATH:$cache/compiler-$architecture/bin
export CC=$triple-gcc AR=$triple-ar RANLIB=$triple-ranlib
export CFLAGS='-O2 -fPIC -ffunction-sections -fdata-sections -fstack-protector-strong -D_FORTIFY_SOURCE=2'
export PKG_CONFIG_LIBDIR=$cache/libraries-$architecture/lib/pkgconfig
unset PKG_CONFIG_PATH CPPFLAGS LDFLAGS
