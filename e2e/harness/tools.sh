# shellcheck shell=bash
# Source this to install the tools of the end-to-end tests in a cache folder. EDDYLINE_E2E_CACHE moves the folder.

if [[ -n ${EDDYLINE_E2E_CACHE:-} ]]; then
    cache=$(realpath -m "$EDDYLINE_E2E_CACHE")
elif ((EUID == 0)); then
    # PostgreSQL refuses to run as root, and the user that runs it instead cannot enter root's home.
    cache=/var/cache/eddyline-e2e
else
    cache=${XDG_CACHE_HOME:-$HOME/.cache}/eddyline-e2e
fi
venv=$cache/venv
services=$cache/services
prometheus=$cache/prometheus
jdbc=$cache/jdbc
rsyslog=$cache/rsyslog
requirements=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../requirements.txt")

export PYTHONDONTWRITEBYTECODE=1

# Unpacks the packages $2... into the folder $1. They are not installed, so that no system service gets started.
unpack_debian_packages() (
    umask 022
    mkdir -p "$1"
    cd "$1" || return
    ((EUID != 0)) || apt-get update -qq
    apt-get download -qq -o APT::Sandbox::User=root "${@:2}"
    for archive in ./*.deb; do
        dpkg -x "$archive" . && rm "$archive"
    done
)

# Each `install_` function ends by recording what it installed, so an interrupted or outdated installation is redone.

install_python_packages() {
    cmp --silent "$requirements" "$venv/installed" && return
    python3 -m venv --clear "$venv"
    "$venv/bin/pip" install --quiet --requirement "$requirements"
    cp "$requirements" "$venv/installed"
}

install_services() {
    local packages=(postgresql=18 minio-server openssl zstd) debian=(pgbouncer libc-ares2 libevent-2.1-7)
    [[ -f $services/installed && $(<"$services/installed") == "${packages[*]} ${debian[*]}" ]] && return
    if ! command -v micromamba >/dev/null; then
        echo "The tests install PostgreSQL and MinIO with micromamba. Put it on PATH and run this again." >&2
        return 1
    fi
    rm -rf "$services"
    (umask 022 && micromamba create --quiet --yes --prefix "$services" --override-channels --channel conda-forge \
        "${packages[@]}")
    unpack_debian_packages "$services/pgbouncer" "${debian[@]}"
    echo "${packages[*]} ${debian[*]}" >"$services/installed"
}

install_jdbc() {
    [[ -e $jdbc/installed ]] && return
    rm -rf "$jdbc"
    unpack_debian_packages "$jdbc" libpostgresql-jdbc-java
    command -v java >/dev/null ||
        micromamba create --quiet --yes --prefix "$jdbc/java" --override-channels --channel conda-forge openjdk=17
    touch "$jdbc/installed"
}

install_rsyslog() {
    [[ -e $rsyslog/installed ]] && return
    rm -rf "$rsyslog"
    unpack_debian_packages "$rsyslog" rsyslog rsyslog-elasticsearch libestr0 libfastjson4
    touch "$rsyslog/installed"
}

# Chromium needs too many libraries to be unpacked.
install_chromium() {
    command -v chromium >/dev/null && return
    if ((EUID != 0)); then
        echo "The console's tests need Chromium. Put it on PATH as chromium, and run this again." >&2
        return 1
    fi
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium fonts-dejavu-core >/dev/null
}

install_prometheus() {
    [[ -e $prometheus/installed ]] && return
    rm -rf "$prometheus"
    unpack_debian_packages "$prometheus" prometheus
    touch "$prometheus/installed"
}

# Exports the variables that the harness needs. If EDDYLINE_BINARY is unset, it first builds the release binary, so call
# it from within the checkout.
use_release_binary() {
    if [[ -z ${EDDYLINE_BINARY:-} ]]; then
        local target
        cargo build --release --bin eddyline
        target=$(cargo metadata --format-version 1 --no-deps |
            "$venv/bin/python" -c 'import json, sys; print(json.load(sys.stdin)["target_directory"])')
        EDDYLINE_BINARY=$target/release/eddyline
    fi
    EDDYLINE_BINARY=$(realpath -e "$EDDYLINE_BINARY")
    export EDDYLINE_BINARY EDDYLINE_E2E_SERVICES=$services/bin
}
