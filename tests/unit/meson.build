policy_checks = declare_dependency(dependencies: policy,
  link_with: static_library('policy_checks', 'invariants.c', 'made_up.c', dependencies: policy))

foreach name, parts : {
  'activity': policy_checks,
  'demand': policy,
  'diagnosis': declare_dependency(sources: '../../daemon/node/breakdown.c', dependencies: cli_shared),
  'fallback': declare_dependency(sources: '../../client/lib/membership/fallback.c', dependencies: common,
    link_args: '-Wl,--wrap=cpuset_online,--wrap=cpuset_read_file,--wrap=devices_scan,--wrap=cgroup_read_limits'),
  'kernel_files': daemon,
  'launchers': common,
  'policy': policy_checks,
  'precedence': declare_dependency(sources: '../../client/cli/run/precedence.c', dependencies: common),
}
  test(name, executable(name + '_test', name + '_test.c', dependencies: [parts, cmocka]), suite: 'unit', timeout: 120)
endforeach
