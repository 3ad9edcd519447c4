common_sources = files('sys/cgroup.c', 'sys/cpuset.c', 'sys/file.c', 'sys/mark.c', 'sys/numa.c', 'sys/process.c',
  'sys/process_handle.c', 'sys/text.c', 'sys/thread.c',
  'rules/affinity.c', 'rules/devices.c', 'rules/identity.c', 'rules/launchers.c', 'rules/openmpi.c',
  'rules/visible.c')
common_library = static_library('common', common_sources, proto_sources, include_directories: includes,
  dependencies: jansson, pic: true, gnu_symbol_visibility: 'hidden')
common = declare_dependency(link_with: common_library, include_directories: includes, dependencies: jansson)
