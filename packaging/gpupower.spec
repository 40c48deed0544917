# `make rpm` has laid the files out under %%{stage}; this only packs them.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w3.zstdio
# Slurm loads the plugin by its path, so it is no library for other packages.
%global __provides_exclude libspank

Name: gpupower
Version: @VERSION@
Release: @REVISION@
Summary: GPU power profiles, limits and budgets for Slurm
License: MIT OR Apache-2.0
Packager: @MAINTAINER@
Recommends: munge-libs

%description
The command, the SPANK plugin, the hooks and the node agent, for compute nodes,
login nodes and the controller. Installing it changes nothing in Slurm.

%package server
Summary: GPU power profiles, limits and budgets for Slurm: the server
Requires: gpupower = %{version}-%{release}

%description server
gpupowerd keeps the power budget and the history, and serves the web page and
the metrics. A cluster has one, usually on its controller.

%install
mkdir -p %{buildroot}
cp -R --preserve=mode %{stage}/gpupower/. %{stage}/gpupower-server/. %{buildroot}

%post -f %{stage}/gpupower.postinst
%preun -f %{stage}/gpupower.prerm
%post server -f %{stage}/gpupower-server.postinst
%preun server -f %{stage}/gpupower-server.prerm

%files -f %{stage}/gpupower.files
%files server -f %{stage}/gpupower-server.files
