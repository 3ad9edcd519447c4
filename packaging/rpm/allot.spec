# Packages the release archive, which `./dev release` builds before it runs rpmbuild. RHEL 8's hwloc and Meson
# are too old to build allot, and only the archive's programs also run inside containers of other systems.

# The programs are stripped already, and the hook has its bytecode, so nothing is processed or compiled.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
# RHEL 8's rpm reads this payload whichever rpm wrote it.
%global _binary_payload w6.xzdio
%global units allotd.socket allotd.service opt-allot-run.mount

Name:           allot
Version:        0.2.0
Release:        1
Summary:        CPU thread budget broker for training jobs
# allot, then the parts of hwloc, inih, jansson, libuv and ncurses that are linked in.
License:        Apache-2.0 AND BSD-2-Clause AND BSD-3-Clause AND ISC AND MIT AND X11
Source0:        allot-%{version}-linux-%{_target_cpu}.tar.gz
ExclusiveArch:  x86_64 aarch64
AutoReqProv:    no
Requires:       glibc >= 2.28
Requires:       /usr/bin/kill
Requires:       systemd
Requires(post): systemd
Requires(preun): systemd
Provides:       bundled(hwloc) bundled(inih) bundled(jansson) bundled(libuv) bundled(ncurses)

%description
allot shares a node's CPUs among the processes that train on its accelerators.
Each gets a guaranteed number of threads on cores near its device, and may
borrow cores that are idle.

This package contains the daemon, the command-line tool, the client library,
the systemd units and a Slurm plugin and task prolog.

%prep
%setup -q -n allot

%build

%install
mkdir -p %{buildroot}/opt/allot
cp -a . %{buildroot}/opt/allot
cd %{buildroot}
mkdir -p etc/allot etc/cdi usr/bin usr/lib usr/share
mv opt/allot/lib/systemd opt/allot/lib/sysusers.d usr/lib
mv opt/allot/share/bash-completion opt/allot/share/man opt/allot/share/zsh usr/share
mv opt/allot/share/allot/allot.conf etc/allot
mv opt/allot/share/allot/cdi.yaml etc/cdi/allot.yaml
ln -s ../../opt/allot/bin/allot ../../opt/allot/bin/allotd usr/bin
# The path that docs/slurm.md gives.
ln -s ../../opt/allot/share/allot usr/share/allot

%post
systemd-sysusers /usr/lib/sysusers.d/allot.conf
[ "$1" -gt 1 ] || systemctl --no-reload --quiet enable %{units} || :
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    # The socket stays up through an upgrade. A job that found it closed would start a daemon of its own.
    if [ "$1" -gt 1 ]; then
        systemctl try-restart allotd.service || :
    else
        systemctl start %{units} || :
    fi
fi

%preun
if [ "$1" -eq 0 ]; then
    [ ! -d /run/systemd/system ] || systemctl stop %{units} allot-metrics.timer || :
    systemctl --no-reload --quiet disable %{units} allot-metrics.timer || :
fi

%postun
if [ "$1" -eq 0 ]; then
    # A newer Python may have cached the hook, and systemd made the mount point.
    rm -rf /opt/allot/libexec
    rmdir /opt/allot/run /opt/allot 2>/dev/null || :
fi
[ ! -d /run/systemd/system ] || systemctl daemon-reload || :

%files
%dir /opt/allot
/opt/allot/allot.sock
/opt/allot/bin
/opt/allot/include
/opt/allot/lib
/opt/allot/libexec
%dir /opt/allot/share
/opt/allot/share/allot
%doc /opt/allot/share/doc
%license /opt/allot/share/licenses
%dir /etc/allot
%config(noreplace) /etc/allot/allot.conf
%dir /etc/cdi
%config(noreplace) /etc/cdi/allot.yaml
/usr/bin/allot
/usr/bin/allotd
/usr/lib/systemd/system/*
/usr/lib/systemd/user/*
/usr/lib/sysusers.d/allot.conf
/usr/share/allot
/usr/share/bash-completion/completions/allot
%doc /usr/share/man/man*/*
/usr/share/zsh/site-functions/_allot

%changelog
* Mon Jan 04 2027 allot maintainers <maintainers@users.noreply.allot.example> - 0.2.0-1
- First RPM. CHANGELOG.md lists the changes to allot.
