#!/bin/sh
# Fuzzes the C kernel under ASan and UBSan:  sh benchmarks/faults/fuzz_kernel.sh [SECONDS] [SEED]
set -eu
here=$(cd "$(dirname "$0")" && pwd)
kernel=$(cd "${KERNEL:-$here/../../rolloutstore/kernel/c}" && pwd)
build=$(mktemp -d)
trap 'rm -r "$build"' EXIT
cd "$build"
flags="-std=c11 -O2 -g -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
"${CC:-gcc}" $flags -c $(ls "$kernel"/*.c | grep -v module.c)
for fuzzer in fuzz_kernel fuzz_pictures; do
    "${CC:-gcc}" $flags -I"$kernel" "$here/$fuzzer.c" ./*.o -lm -o "$fuzzer"
    "./$fuzzer" "${1:-15}" "${2:-0}"
done
