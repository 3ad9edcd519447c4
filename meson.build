# c2x is the only name that Debian 12's Meson has for C23.
project('allot', 'c', version: '0.2.0', license: 'Apache-2.0', meson_version: '>=1.0',
  default_options: ['c_std=c2x', 'warning_level=2', 'buildtype=debugoptimized'])

cc = meson.get_compiler('c')
# The release files for Arm come from conda-forge's cross compiler, which is one version behind.
oldest = {'gcc': meson.is_cross_build() ? '15' : '16', 'clang': '22'}.get(cc.get_id(), '0')
if cc.version().version_compare('<' + oldest)
  error('allot needs @0@ @1@ or later, and this is version @2@. Name a newer compiler in CC.'.format(
    cc.get_id(), oldest, cc.version()))
endif

add_project_arguments('-D_GNU_SOURCE', '-DALLOT_VERSION="@0@"'.format(meson.project_version()),
  '-Wshadow', '-Wvla', '-Wno-missing-field-initializers',
  '-ffunction-sections', '-fdata-sections', language: 'c')
add_project_link_arguments('-Wl,--gc-sections', language: 'c')
if get_option('benchmarks')
  add_languages('cpp', native: false)
  add_project_arguments('-std=c++23', language: 'cpp')
endif

if not cc.has_function('closefrom')  # which came with glibc 2.34
  add_project_arguments('-include', meson.project_source_root() / 'common/sys/old_libc.h', language: 'c')
endif
includes = include_directories('.', 'include')
jansson = dependency('jansson', version: '>=2.13')
threads = dependency('threads')

subdir('proto')
subdir('common')
subdir('client/lib')
if get_option('daemon')
  subdir('daemon')
  subdir('client/cli')
  subdir('client/python')
  if get_option('service')
    subdir('systemd')
    subdir('packaging')
  endif
endif
if get_option('tests') or get_option('benchmarks')
  subdir('tests')
endif
if get_option('fuzzers') or (get_option('tests') and get_option('daemon'))
  subdir('tests/fuzz')
endif
