project('allot', 'c', version: '0.2.0', license: 'Apache-2.0', meson_version: '>=0.61',
  default_options: ['c_std=c11', 'warning_level=2', 'buildtype=debugoptimized'])

add_project_arguments('-D_GNU_SOURCE', '-DALLOT_VERSION="@0@"'.format(meson.project_version()),
  '-Wshadow', '-Wstrict-prototypes', '-Wvla', '-Wno-missing-field-initializers',
  '-ffunction-sections', '-fdata-sections', language: 'c')
add_project_link_arguments('-Wl,--gc-sections', language: 'c')
if get_option('benchmarks')
  add_languages('cpp', native: false)
  add_project_arguments('-std=c++17', language: 'cpp')
endif

cc = meson.get_compiler('c')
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
