cli_library = static_library('cli', 'shared/cli.c', 'shared/diagnosis.c', 'shared/events.c', 'shared/ledger.c', 'shared/output.c',
  dependencies: common)
cli_shared = declare_dependency(link_with: cli_library, dependencies: common)

run_sources = files('run/binder.c', 'run/caller.c', 'run/detach.c', 'run/exports.c', 'run/helper.c',
  'run/guard.c', 'run/history.c', 'run/pins.c', 'run/strays.c',
  'run/hook.c', 'run/mpirun.c', 'run/numactl.c', 'run/own_daemon.c',
  'run/precedence.c', 'run/priorities.c', 'run/programs.c',
  'run/ranks.c', 'run/report.c', 'run/report_parent.c', 'run/run.c', 'run/slurm.c', 'run/surroundings.c',
  'run/witness.c')
admin_sources = files('admin/explain.c', 'admin/findings.c', 'admin/metrics.c', 'admin/plan.c', 'admin/set.c',
  'admin/status.c', 'admin/top_launcher.c', 'admin/watch.c')
executable('allot', 'main.c', run_sources, admin_sources, join_sources,
  dependencies: cli_shared, install: true)

executable('numactl', 'run/numactl_stand_in.c', dependencies: common, install: true, install_dir: 'libexec/allot/bin')

# `allot top` looks for this program at ../libexec/allot from its own directory.
executable('allot-top', 'top/main.c', 'top/map.c', 'top/members.c', 'top/paint.c', 'top/view.c',
  dependencies: [cli_shared, dependency('ncursesw', version: '>=6.2')], install: true,
  install_dir: 'libexec/allot')
