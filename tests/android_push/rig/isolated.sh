#!/bin/bash
# isolated.sh DIR COMMAND...: run COMMAND where an adbd, which asks for no authentication, can do no harm: with a
# loopback of its own, no vsock, and processes that all end with it. DIR is what fetch.sh filled.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
if [ "$1" != --inside ]; then
    exec python3 "$here/no_vsock.py" unshare --net --pid --fork --kill-child --mount-proc "$0" --inside "$@"
fi
dir=$(realpath "$2"); shift 2
ip link set lo up
mkdir -p "$dir/run"; mount -t tmpfs tmpfs "$dir/run"; mkdir "$dir/run/bin"
export TOOLS=$dir/root PHONE=$dir/run/phone ORT_HEADERS=$dir/onnxruntime/include PATH=$dir/run/bin:$PATH
lib=$TOOLS/usr/lib/x86_64-linux-gnu
cat > "$dir/run/bin/adb" <<END
#!/bin/sh
HOME="$dir/run" TMPDIR="$dir/run" ADB_MDNS=0 ADB_EMU=0 ADB_USB=0 LD_LIBRARY_PATH="$lib/android:$lib" \
exec "$TOOLS/usr/bin/adb" "\$@"
END
chmod +x "$dir/run/bin/adb"
"$@"
