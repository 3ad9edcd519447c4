node_file = custom_target('fuzz-node', output: 'node.xml', env: {'PYTHONPATH': meson.project_source_root() / 'tests'},
  command: [find_program('python3'), '-B', '-c',
    'import pathlib, support.topology as t; t.write(pathlib.Path("@OUTPUT@"), cores=4, devices=4)'])
rig = declare_dependency(sources: ['rig.c', node_file], dependencies: daemon,
  compile_args: '-DNODE_FILE="@0@"'.format(node_file.full_path()))

# With -Dfuzzers each target is a libFuzzer program. Otherwise it is a test that replays its saved inputs.
foreach name, parts : {
  'cgroup': common,
  'config': daemon,
  'devices': common,
  'launchers': common,
  'replies': common,
  'requests': rig,
  'state': rig,
}
  if get_option('fuzzers')
    executable('fuzz-' + name, name + '.c', 'fuzz.c', dependencies: parts, link_args: '-fsanitize=fuzzer')
  else
    replay = executable('replay-' + name, name + '.c', 'fuzz.c', 'replay.c', dependencies: parts)
    test('fuzz-inputs-' + name, replay, args: meson.current_source_dir() / 'inputs' / name)
  endif
endforeach
