# The daemon reads /etc/allot/allot.conf. This copy is an example, so installing never overwrites a site's.
data = get_option('datadir')
install_data('allot.conf', install_dir: data / 'allot')

prolog_dir = data / 'allot/slurm'
configure_file(input: 'slurm/task-prolog.in', output: 'task-prolog', install_dir: prolog_dir, install_mode: 'rwxr-xr-x',
  configuration: {
    'bindir': get_option('prefix') / get_option('bindir'),
    'prolog': get_option('prefix') / prolog_dir / 'task-prolog',
  })
install_data('slurm/spank.c', install_dir: prolog_dir)

scdoc = find_program('scdoc', native: true)
foreach page : ['allot.1', 'liballot.3', 'allotd.8', 'allot.conf.5']
  custom_target(page, input: '../docs/man' / page + '.scd', output: page, command: scdoc, feed: true, capture: true,
    install: true, install_dir: get_option('mandir') / 'man' + page.split('.')[-1])
endforeach

install_data('completions/allot.bash', rename: 'allot', install_dir: data / 'bash-completion/completions')
install_data('completions/_allot', install_dir: data / 'zsh/site-functions')
