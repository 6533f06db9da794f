#!/usr/bin/env bash
# A throwaway single-node Kubernetes cluster that needs no Docker and no image registry.
#
#   cluster.sh install                    fetch the tools (Debian 12: apt and micromamba)
#   cluster.sh up                         start an empty cluster
#   cluster.sh run CMD...                 run CMD on the cluster's network, as cluster admin
#   cluster.sh down                       stop it, and all that `run` started; logs are kept
#
# The node has its own network, mount, PID and cgroup namespaces, and no link leads out of
# the network namespace. Pods reach servers started with `run` at $CLUSTER_NODE_IP.
# Needs root. Settings: CLUSTER_NAME, CLUSTER_STATE_DIR, CLUSTER_TOOLS_DIR (neither under
# /run, /var/lib or /var/log, which the node replaces), CLUSTER_TIMEOUT (seconds per step),
# CLUSTER_IPV6 (if set, there are no other addresses).
set -euo pipefail

export CLUSTER_NAME=${CLUSTER_NAME:-e2e-cluster}
STATE=$(realpath -m "${CLUSTER_STATE_DIR:-${TMPDIR:-/tmp}/$CLUSTER_NAME}")
TOOLS=$(realpath -m "${CLUSTER_TOOLS_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/e2e-cluster-tools}")
SELF=$(realpath "${BASH_SOURCE[0]}")
NETNS=/run/netns/$CLUSTER_NAME TIMEOUT=${CLUSTER_TIMEOUT:-120}
NODE=node1
if [[ -z ${CLUSTER_IPV6:-} ]]; then
  NODE_IP=10.200.0.2 POD_CIDR=10.244.0.0/24 SERVICE_CIDR=10.96.0.0/24 API_IP=10.96.0.1
  NODE_HOST=$NODE_IP NODE_ADDRESS=$NODE_IP/24 DEFAULT_ROUTE=0.0.0.0/0
else
  NODE_IP=fd00:200::2 POD_CIDR=fd00:244::/64 SERVICE_CIDR=fd00:96::/112 API_IP=fd00:96::1
  NODE_HOST=[$NODE_IP] NODE_ADDRESS="$NODE_IP/64 nodad" DEFAULT_ROUTE=::/0
fi
export CLUSTER_STATE_DIR=$STATE CLUSTER_TOOLS_DIR=$TOOLS CLUSTER_NODE_IP=$NODE_IP CLUSTER_NODE_HOST=$NODE_HOST
export KUBECONFIG=$STATE/pki/admin.conf KUBECACHEDIR=$STATE/data/kubecache
export CONTAINERD_ADDRESS=$STATE/data/containerd.sock PATH=$TOOLS/bin:$PATH:/usr/sbin:/sbin

die() { echo "cluster: $*" >&2; exit 1; }

await() { # DESCRIPTION CMD...
  local deadline=$((SECONDS + TIMEOUT))
  until "${@:2}" >"$STATE/logs/await.log" 2>&1; do
    ((SECONDS < deadline)) || die "timed out waiting for $1; see $STATE/logs"
    sleep 0.3
  done
}

cmd_install() {
  [[ ! -e $TOOLS/installed ]] || return 0
  mkdir -p "$TOOLS/bin" "$TOOLS/debs"
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends --no-upgrade \
    iproute2 iptables libseccomp2 openssl
  # These are unpacked, not installed, so that no system service gets started.
  (cd "$TOOLS/debs" && apt-get download -qq -o APT::Sandbox::User=root \
    busybox-static catatonit containerd containernetworking-plugins etcd-server runc)
  for deb in "$TOOLS"/debs/*.deb; do dpkg -x "$deb" "$TOOLS/deb"; done
  rm -rf "$TOOLS/debs" "$TOOLS/conda"
  micromamba create -q -y -p "$TOOLS/conda" --override-channels -c conda-forge \
    kubernetes-{server,node,client}=1.34 kubernetes-helm=4 coredns
  ln -sf "$TOOLS"/conda/bin/{kube*,helm,coredns} "$TOOLS"/deb/{bin/busybox,usr/sbin/runc} \
    "$TOOLS"/deb/usr/bin/{catatonit,containerd,containerd-shim-runc-v2,ctr,etcd} "$TOOLS/bin"
  touch "$TOOLS/installed"
}

identity() { # NAME SUBJECT: writes NAME.key, NAME.crt and the kubeconfig NAME.conf
  local p=$STATE/pki
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 -subj "$2" \
    -CA "$p/ca.crt" -CAkey "$p/ca.key" -keyout "$p/$1.key" -out "$p/$1.crt" \
    -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth \
    -addext "subjectAltName=IP:$NODE_IP,IP:$API_IP,DNS:kubernetes.default.svc,DNS:kubernetes.default.svc.cluster.local"
  cat >"$p/$1.conf" <<END
apiVersion: v1
kind: Config
clusters: [{name: c, cluster: {server: "https://$NODE_HOST:6443", certificate-authority: $p/ca.crt}}]
users: [{name: u, user: {client-certificate: $p/$1.crt, client-key: $p/$1.key}}]
contexts: [{name: c, context: {cluster: c, user: u}}]
current-context: c
END
}

write_pki() (
  umask 077
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 \
    -subj /CN=cluster-ca -keyout "$STATE/pki/ca.key" -out "$STATE/pki/ca.crt"
  openssl genrsa -out "$STATE/pki/sa.key" 2048
  identity admin /O=system:masters/CN=admin
  identity apiserver /CN=kube-apiserver
  identity kubelet "/O=system:nodes/CN=system:node:$NODE"
  for c in controller-manager scheduler proxy; do identity "$c" "/CN=system:kube-$c"; done
)

write_config() {
  printf 'nameserver %s\n' "$NODE_IP" >"$STATE/etc/resolv.conf"
  cat >"$STATE/etc/containerd.toml" <<END
version = 2
root = "$STATE/data/containerd"
state = "$STATE/data/containerd-state"
disabled_plugins = ["io.containerd.internal.v1.opt"]
grpc.address = "$CONTAINERD_ADDRESS"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "pause:local"
restrict_oom_score_adj = true # lowering the score needs CAP_SYS_RESOURCE
disable_apparmor = true
cni = { bin_dir = "$TOOLS/deb/usr/lib/cni", conf_dir = "$STATE/etc/cni" }
END
  cat >"$STATE/etc/cni/bridge.conflist" <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0",
  "isDefaultGateway": true, "hairpinMode": true, "ipam": {"type": "host-local", "subnet": "$POD_CIDR"}}]}
END
  cat >"$STATE/etc/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://$CONTAINERD_ADDRESS
authentication: {x509: {clientCAFile: $STATE/pki/ca.crt}}
tlsCertFile: $STATE/pki/kubelet.crt
tlsPrivateKeyFile: $STATE/pki/kubelet.key
clusterDNS: ["$NODE_IP"]
clusterDomain: cluster.local
resolvConf: $STATE/etc/resolv.conf
volumePluginDir: /var/lib/kubelet/volume-plugins
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
imageGCHighThresholdPercent: 100 # a collected image could not be pulled again
evictionHard: {memory.available: 100Mi}
END
  cat >"$STATE/etc/Corefile" <<END
.:53 {
  bind $NODE_IP
  errors
  kubernetes cluster.local in-addr.arpa {
    kubeconfig $KUBECONFIG c
  }
}
END
}

make_network() {
  ip netns add "$CLUSTER_NAME"
  # Service addresses need a default route. It points at a bridge that has no ports.
  ip -n "$CLUSTER_NAME" -batch - <<END
link set lo up
link add void0 type bridge
addr add dev void0 $NODE_ADDRESS
link set void0 up
route add $DEFAULT_ROUTE dev void0
END
  nsenter --net="$NETNS" sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1 \
    ${CLUSTER_IPV6:+net.ipv6.conf.all.forwarding=1 net.ipv6.conf.default.accept_dad=0 net.bridge.bridge-nf-call-ip6tables=1}
}

# Moves this shell into new cgroups, listed in etc/cgroups for `down`. With cgroup v1 they
# are children of the caller's, so the caller's limits hold for the whole cluster.
enter_cgroups() {
  local controllers path dir f
  while IFS=: read -r _ controllers path; do
    if [[ -e /sys/fs/cgroup/cgroup.controllers ]]; then path=; elif [[ -z $controllers ]]; then continue; fi
    dir=/sys/fs/cgroup/${controllers#name=}$path/$CLUSTER_NAME
    mkdir "$dir"
    echo "$dir" >>"$STATE/etc/cgroups"
    if [[ $controllers == cpuset ]]; then
      for f in cpuset.cpus cpuset.mems; do cat "$dir/../$f" >"$dir/$f"; done
    fi
    echo "$BASHPID" >"$dir/cgroup.procs"
  done <<<"$(</proc/self/cgroup)"
}

node_mounts() {
  local controllers setting file
  umount -l /sys
  mount -t sysfs sysfs /sys
  if grep -q '^[1-9]' /proc/self/cgroup; then
    mount -t tmpfs cgroup /sys/fs/cgroup
    while IFS=: read -r _ controllers _; do
      [[ -z $controllers ]] || mount -m -t cgroup -o "${controllers/#name=/none,name=}" cgroup "/sys/fs/cgroup/${controllers#name=}"
    done </proc/self/cgroup
  else # cgroup v2 (untested): a cgroup with children may hold no processes itself
    mount -t cgroup2 cgroup /sys/fs/cgroup
    mkdir /sys/fs/cgroup/init
    for file in 1 $$; do echo "$file" >/sys/fs/cgroup/init/cgroup.procs; done
  fi
  # Replace the next four paths with private ones, because the kubelet, containerd and CNI have them hard-coded.
  mount --bind "$STATE/etc/resolv.conf" /etc/resolv.conf
  mount -t tmpfs run /run
  mount --bind "$STATE/data/lib" /var/lib
  mount --bind "$STATE/logs" /var/log
  # The kubelet would change these kernel settings for the whole machine, so give it private copies of their files.
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run)
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
  done
  mount --make-rshared /
}

start() { "$@" >"$STATE/logs/$1.log" 2>&1 & }

cmd_node() { # runs inside the node's namespaces
  local p=$STATE/pki
  [[ $PPID == 1 && $$ == 2 ]] || die "only 'up' starts the node"
  hostname "$NODE"
  node_mounts
  start etcd --data-dir "$STATE/data/etcd" --logger zap --unsafe-no-fsync
  start containerd --config "$STATE/etc/containerd.toml"
  start kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$NODE_IP" \
    --service-cluster-ip-range "$SERVICE_CIDR" --authorization-mode Node,RBAC \
    --enable-admission-plugins NodeRestriction,OwnerReferencesPermissionEnforcement \
    --client-ca-file "$p/ca.crt" --tls-cert-file "$p/apiserver.crt" --tls-private-key-file "$p/apiserver.key" \
    --kubelet-client-certificate "$p/admin.crt" --kubelet-client-key "$p/admin.key" \
    --kubelet-certificate-authority "$p/ca.crt" --kubelet-preferred-address-types InternalIP \
    --service-account-issuer https://kubernetes.default.svc.cluster.local \
    --service-account-key-file "$p/sa.key" --service-account-signing-key-file "$p/sa.key"
  await "the API server" kubectl get --raw /readyz
  start kube-controller-manager --kubeconfig "$p/controller-manager.conf" --leader-elect=false \
    --secure-port 0 --use-service-account-credentials --root-ca-file "$p/ca.crt" \
    --service-account-private-key-file "$p/sa.key" --flex-volume-plugin-dir /var/lib/kubelet/volume-plugins
  start kube-scheduler --kubeconfig "$p/scheduler.conf" --leader-elect=false --secure-port 0
  start kubelet --kubeconfig "$p/kubelet.conf" --config "$STATE/etc/kubelet.yaml" --node-ip "$NODE_IP"
  start coredns -conf "$STATE/etc/Corefile"
  await "the node" kubectl get node "$NODE"
  start kube-proxy --kubeconfig "$p/proxy.conf" --cluster-cidr "$POD_CIDR" --conntrack-max-per-core 0
  wait
}

storage() { # a default StorageClass over a fixed pool of volumes; each can be bound once
  echo '{apiVersion: storage.k8s.io/v1, kind: StorageClass, provisioner: kubernetes.io/no-provisioner,
    volumeBindingMode: WaitForFirstConsumer,
    metadata: {name: local, annotations: {storageclass.kubernetes.io/is-default-class: "true"}}}'
  for i in {01..32}; do
    mkdir "$STATE/data/pv$i"
    echo "---
{apiVersion: v1, kind: PersistentVolume, metadata: {name: pv$i}, spec: {storageClassName: local,
  capacity: {storage: 1Ti}, accessModes: [ReadWriteOnce], local: {path: $STATE/data/pv$i},
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions:
    [{key: kubernetes.io/hostname, operator: In, values: [$NODE]}]}]}}}}"
  done
}

cmd_up() {
  [[ -e $TOOLS/installed ]] || die "run 'install' first"
  [[ ! -e $NETNS ]] || die "already up; run 'down' first"
  [[ -e $STATE/.cluster || -z $(ls -A "$STATE" 2>/dev/null) ]] || die "$STATE holds other files"
  cmd_down
  rm -rf "${STATE:?}/logs"
  mkdir -p "$STATE"/{etc/cni,pki,logs,data/lib}
  touch "$STATE/.cluster"
  trap cmd_down EXIT
  write_pki 2>"$STATE/logs/openssl.log"
  write_config
  make_network
  (
    enter_cgroups
    exec setsid -f env -i PATH="$PATH" HOME="$STATE/data" CLUSTER_NAME="$CLUSTER_NAME" CLUSTER_TIMEOUT="$TIMEOUT" \
      CLUSTER_STATE_DIR="$STATE" CLUSTER_TOOLS_DIR="$TOOLS" CLUSTER_IPV6="${CLUSTER_IPV6:-}" nsenter --net="$NETNS" \
      unshare --mount --pid --cgroup --uts --ipc --fork --mount-proc catatonit -- bash "$SELF" node
  ) </dev/null >"$STATE/logs/node.log" 2>&1 || die "cannot start the node; see $STATE/logs"
  await containerd test -S "$CONTAINERD_ADDRESS"
  import_pause_image >/dev/null
  await "the node" "$SELF" run kubectl wait --for condition=Ready --timeout 5s "node/$NODE"
  { echo ---; storage; } | "$SELF" run kubectl create -f - >/dev/null
  await "service accounts" "$SELF" run kubectl get serviceaccount/default configmap/kube-root-ca.crt
  await "DNS and the service proxy" "$SELF" run timeout 2 bash -c ': </dev/tcp/kubernetes.default.svc.cluster.local/443'
  trap - EXIT
  echo "cluster: up after ${SECONDS}s"
}

cmd_run() {
  [[ -e $NETNS ]] || die "not up"
  # shellcheck disable=SC2016 # expanded by the inner shell
  exec env -u http_proxy -u https_proxy -u all_proxy -u HTTP_PROXY -u HTTPS_PROXY -u ALL_PROXY \
    nsenter --net="$NETNS" unshare --mount \
    sh -c 'mount --bind "$0" /etc/resolv.conf && exec "$@"' "$STATE/etc/resolv.conf" "$@"
}

import_pause_image() { # the image that holds a pod's namespaces
  local dir root lib
  dir=$(mktemp -d -p "$STATE/data") root=$dir/root
  install -D "$TOOLS/bin/catatonit" "$root/catatonit"
  for lib in $(ldd "$root/catatonit" 2>/dev/null | grep -o '/[^ ]*'); do install -D "$lib" "$root$lib"; done
  tar -C "$root" --sort=name --mtime=@0 -cf "$dir/layer.tar" .
  cat >"$dir/config.json" <<END
{"os": "linux", "architecture": "$(dpkg --print-architecture)",
 "config": {"Entrypoint": ["/catatonit", "-P"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <"$dir/layer.tar" | cut -c-64)"]}}
END
  echo '[{"Config": "config.json", "RepoTags": ["pause:local"], "Layers": ["layer.tar"]}]' >"$dir/manifest.json"
  tar -C "$dir" -c manifest.json config.json layer.tar | ctr -n k8s.io images import -
  rm -rf "$dir"
}

members() { # CGROUP...: the IDs of the processes in these or in the network namespace
  (($# == 0)) || find "$@" -name cgroup.procs -exec cat {} + || true
  ip netns pids "$CLUSTER_NAME" || true
} 2>/dev/null

cmd_down() {
  [[ -e $STATE/.cluster && -d $STATE/etc ]] || return 0
  local pids dirs=() dir deadline=$((SECONDS + 60))
  [[ ! -e $STATE/etc/cgroups ]] || mapfile -t dirs <"$STATE/etc/cgroups"
  while pids=$(members "${dirs[@]}" | sort -u) && [[ -n $pids ]]; do
    ((SECONDS < deadline)) || die "processes will not stop: $pids"
    xargs kill -KILL <<<"$pids" 2>/dev/null || true
    sleep 0.2
  done
  for dir in "${dirs[@]}"; do
    [[ ! -d $dir ]] || await "cgroup $dir to empty" find "$dir" -depth -type d -delete
  done
  [[ ! -e $NETNS ]] || ip netns delete "$CLUSTER_NAME"
  rm -rf --one-file-system "${STATE:?}"/{etc,pki,data}
}

case ${1:-} in
  install | up | down | run | node) ((EUID == 0)) || die "needs root"; "cmd_$1" "${@:2}" ;;
  *) sed -n '2,13s/^# \?//p' "$SELF" >&2; exit 2 ;;
esac
