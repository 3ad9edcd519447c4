libm = meson.get_compiler('c').find_library('m')
emulation = meson.is_cross_build() ? ['-DUNDER_QEMU'] : []

foreach name : ['loops', 'tasks', 'workers']
  test('pool-' + name,
    executable(name + '_test', name + '_test.c', c_args: emulation, dependencies: [allot, cmocka, libm]),
    env: ['ALLOT_DISABLE=1'], suite: 'pool', timeout: 120)
endforeach

executable('stress', 'stress.c', dependencies: allot, c_args: emulation)
executable('obey', 'obey.c', dependencies: allot)
executable('unload', 'unload.c', include_directories: includes, dependencies: cc.find_library('dl', required: false))
executable('interpreter', meson.project_source_root() / 'examples/interpreter.c', dependencies: allot)
