#!/bin/sh
# build.sh OUT [VERSION]: build the worker for Android into the folder OUT, which is what --worker takes.
# Needs ANDROID_NDK_HOME, curl and unzip. ONNX Runtime's header and library come from its Maven package.
set -eu
out=${1:?usage: build.sh OUT [ONNX Runtime version]}
version=${2:-1.24.3}
package=onnxruntime-android-qnn
compiler=$(echo "${ANDROID_NDK_HOME:?set it to your NDK}"/toolchains/llvm/prebuilt/*/bin/aarch64-linux-android29-clang)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

curl --fail --location --output "$scratch/ort.aar" \
    "${MAVEN_URL:-https://repo.maven.apache.org/maven2}/com/microsoft/onnxruntime/$package/$version/$package-$version.aar"
unzip -q "$scratch/ort.aar" 'headers/*' 'jni/arm64-v8a/*' -d "$scratch"
mkdir -p "$out"
cp "$scratch"/jni/arm64-v8a/libonnxruntime.so "$out"
"$compiler" -std=c99 -O2 -Wall -Wextra -I "$scratch/headers" "$(dirname "$0")/qnn_worker.c" -o "$out/qnn_worker" -ldl
echo "Built $out/qnn_worker. Run with: --backend adb --worker $out --sdk YOUR_QAIRT_SDK"
