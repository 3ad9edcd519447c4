policy_library = static_library('policy', 'policy/activity.c',
  'policy/confinement.c', 'policy/demand.c', 'policy/fair.c', 'policy/homes.c',
  'policy/lend.c', 'policy/node.c', 'policy/partition.c', 'policy/policy.c', 'policy/shares.c',
  dependencies: common)
policy = declare_dependency(link_with: policy_library, dependencies: common)

daemon_dependencies = [policy, dependency('libuv', version: '>=1.40'), dependency('libsystemd', version: '>=247'),
  dependency('hwloc', version: '>=2.4'), dependency('inih'), cc.find_library('m')]
daemon_library = static_library('daemon', 'config.c', 'log.c',
  'node/breakdown.c', 'node/cpu_load.c', 'node/discovery.c', 'node/machine.c', 'node/masks.c',
  'node/meter.c', 'node/topology.c',
  'ledger/admission.c', 'ledger/caps.c', 'ledger/ledger.c', 'ledger/members.c', 'ledger/restore.c',
  'ledger/scopes.c', 'ledger/store.c', 'ledger/users.c',
  'loop/monitor.c', 'loop/publish.c', 'loop/sampler.c',
  'api/connection.c', 'api/explain.c', 'api/join.c', 'api/methods.c', 'api/parameters.c',
  'api/replies.c', 'api/views.c',
  dependencies: daemon_dependencies)
daemon = declare_dependency(link_with: daemon_library, dependencies: daemon_dependencies)

executable('allotd', 'main.c', 'service.c', dependencies: daemon, install: true)
