#!/usr/bin/env bash
# Builds, tests, sanitizes, trains and times the CUDA back end on a card, with no network: see docs/gpu-check.md.
#
#   scripts/gpu_check.sh --download VERSION [--have FILE]   Beforehand, with a network: fills the folder wheels
#   scripts/gpu_check.sh [--rehearse] [STAGE ...]           --rehearse runs small versions without a card
set -u
if [[ ${1:-} == --download ]]; then
  exec "${PYTHON:-python3}" "$(dirname "$0")/wheels.py" ${WHEELS:+--to "$WHEELS"} "${@:2}"
fi

root=$(realpath "$(dirname "$0")/..")
out=$(realpath -m "${OUT:-$root/build/gpu_check}")
wheels=$(realpath -m "${WHEELS:-$root/wheels}")
parent=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)') || exit
cd "$root" || exit

stages=(build doctor tests sanitizers mnist tiles compare compiled)
venv=$root/build/gpu_check/venv
name=gpu_check-$(date +%Y%m%d-%H%M%S)
logs=$root/build/gpu_check/$name

refuse() {
  echo "$1" >&2
  exit 2
}

rehearsal=""
if [[ ${1:-} == --rehearse ]]; then
  rehearsal=1
  shift
fi
for stage in "$@"; do
  if [[ " ${stages[*]} " != *" $stage "* ]]; then refuse "there is no stage '$stage'; choose from: ${stages[*]}"; fi
done
if (($#)); then stages=("$@"); fi
if [[ ! ${MINUTES:=9} =~ ^[1-9][0-9]*$ ]]; then refuse "MINUTES must be a whole number above 0, not '$MINUTES'"; fi
deadline=$((60 * MINUTES - 20)) # The rest is for killing what hangs, and for the summary.

if [[ $rehearsal ]]; then
  card="A rehearsal: no card was used"
elif ! card=$(nvidia-smi --query-gpu=name,driver_version --format=csv,noheader); then
  refuse "no NVIDIA card was found; --rehearse runs what needs none"
fi
mkdir -p "$out" "$logs" || exit
python=$parent
if [[ -x $venv/bin/python ]]; then python=$venv/bin/python; fi
export PATH=$venv/bin:$PATH PYTHONUNBUFFERED=1

# within SECONDS COMMAND...: the limit is that of a 9-minute check, and grows with MINUTES.
within() {
  local limit=$(($1 * (MINUTES > 9 ? MINUTES : 9) / 9))
  shift
  if ((limit > deadline - SECONDS)); then limit=$((deadline - SECONDS)); fi
  if [[ $rehearsal ]]; then limit=1d; elif ((limit < 1)); then return 124; fi
  timeout --kill-after=5 "$limit" "$@" &
  wait $!
}

# For every architecture, since that is the code that users get. The environment sees its parent's packages, and
# pip takes from the wheels only what is missing there.
stage_build() {
  "$parent" -m venv --clear --without-pip "$venv" || return
  python=$venv/bin/python
  local packages cuda=ON install=("$python" -m pip install --no-index --find-links "$wheels")
  packages=$("$python" -c 'import site; print(site.getsitepackages()[0])') || return
  "$parent" - >"$packages/parent.pth" <<'EOF' || return
import site
for folder in [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages():
    print(f"import site; site.addsitedir({folder!r})")
EOF
  if [[ $rehearsal ]]; then cuda=OFF; fi
  if [[ -f $wheels/requirements.txt ]]; then within 60 "${install[@]}" -r "$wheels/requirements.txt" || return; fi
  MINIDNN_CUDA=$cuda within 300 "${install[@]}" --no-build-isolation --no-deps --ignore-requires-python .
}

# Prints the card's precisions, and fails with the reason if minidnn cannot use it.
card_precisions() {
  within 20 "$python" -c 'import sys
from minidnn import DeviceError, devices
try:
    print("bf16 fp32" if devices.cuda().open(bf16=True).bf16 else "fp32")
except DeviceError as error:
    sys.exit(str(error))'
}

# Every stage names its device: `auto` would pass on the CPU.
stage_doctor() {
  local device=cuda
  if [[ $rehearsal ]]; then device=cpu; fi
  within 60 "$python" -m minidnn doctor --device "$device"
}

stage_tests() {
  local choice=(-k gpu -n 6)
  if [[ $rehearsal ]]; then
    choice=(-k 'emulator-bf16 and softmax')
  else
    card_precisions || return # The tests leave out a card that does not open.
  fi
  within 150 "$python" -m pytest -q --tb=short "${choice[@]}" tests
}

# All at once. A rehearsal lacks compute-sanitizer, and runs the same sweep once under the emulator's sanitizers.
stage_sanitizers() {
  if [[ $rehearsal ]]; then
    within 0 "$python" -m pytest -q tests/test_cuda_kernels.py -k 'under_sanitizers and bf16'
    return
  fi
  local tool precision precisions job jobs=() status=0
  precisions=$(card_precisions) || return
  for tool in memcheck racecheck initcheck synccheck; do
    for precision in $precisions; do
      within 100 compute-sanitizer --tool "$tool" --error-exitcode 1 "$python" -m tests.cuda_sweep gpu "$precision" \
        >"$logs/$tool-$precision.log" 2>&1 &
      jobs+=($!)
    done
  done
  for job in "${jobs[@]}"; do wait "$job" || status=$?; done
  (cd "$logs" && tail -n 2 {mem,race,init,sync}check-*.log)
  return $status
}

stage_mnist() {
  local job=(mnist.yaml device=cuda) least=0.99
  if [[ $rehearsal ]]; then
    job=(mnist.yaml device=cpu threads=1 train.epochs=1 'layers=[{dense: {units: 10}}]')
    least=0.8
  fi
  within 60 "$python" -m minidnn train "${job[@]}" "out=$logs/mnist" || return
  "$python" -c 'import json, sys
accuracy, least = json.load(sys.stdin)["test_accuracy"], float(sys.argv[1])
print(f"the test accuracy is {accuracy:.2%}, and must be {least:.0%}")
sys.exit(accuracy < least)' "$least" <"$logs/mnist/result.json"
}

stage_tiles() {
  if [[ $rehearsal ]]; then
    within 0 "$python" -m pytest -q tests/test_cuda_device.py -k tile_timings
  else
    within 60 "$python" -m scripts.time_tiles
  fi
}

# benchmark SECONDS OPTION...: if time runs out, the rows that finished are still shown.
benchmark() {
  local suites options=(--device cuda --rounds 3) results=$logs/$stage.json status
  read -ra suites <<<"${SUITES:-}"
  if [[ $rehearsal ]]; then
    options=(inference --threads 1 --rounds 1 --no-compile) suites=()
  else
    local mebibytes
    mebibytes=$(nvidia-smi --query-gpu=memory.free --format=csv,noheader,nounits | head -n 1)
    options+=(--at-once $((mebibytes < 4096 ? 1 : mebibytes / 4096)))
  fi
  within "$1" "$python" -m benchmarks "${suites[@]}" "${options[@]}" "${@:2}" --seconds 0.1 --out "$results" \
    2>"$logs/$stage-progress.log"
  status=$?
  if ((status >= 124)) && [[ -f $results ]]; then "$python" -m benchmarks --read "$results"; fi
  if ((status)); then tail -n 10 "$logs/$stage-progress.log"; fi
  return $status
}

# torch.compile can take a minute for one network, so every row is first measured without it.
stage_compare() { benchmark "$deadline" --no-compile; }
stage_compiled() { benchmark "$deadline"; }

# Tables are shown whole. Of other logs the end is enough, and the archive has the rest.
excerpt() {
  echo "== $stage"
  case $stage:$1 in
    doctor:* | sanitizers:* | tiles:* | compare:* | compiled:*) cat "$logs/$stage.log" ;;
    *:ok) tail -n 1 "$logs/$stage.log" ;;
    *) tail -n 40 "$logs/$stage.log" ;;
  esac
}

conclude() {
  excerpt "$1" >>"$logs/summary.txt"
  verdicts+=("$(printf '%-11s %4d s  %s' "$stage" $((SECONDS - start)) "$1")")
  echo "${verdicts[-1]}"
}

finish() {
  printf '%s\n' "== summary" "$card" "${verdicts[@]}" >>"$logs/summary.txt"
  tee "$out/$name.txt" <"$logs/summary.txt"
  tar -czf "$out/$name.tar.gz" --exclude '*.safetensors' -C "$logs/.." "$name" && rm -r "$logs"
  echo "This summary is $out/$name.txt, and the logs are $name.tar.gz beside it."
  exit "$1"
}

# Ctrl-C does not reach timeout's process group. The stage's redirection is still in force when this runs.
interrupt() {
  trap '' INT TERM
  exec >&3 2>&4
  for job in $(jobs -p); do kill "$job"; done
  conclude INTERRUPTED
  finish 130
}
exec 3>&1 4>&2
trap interrupt INT TERM

verdicts=() failed=0
for stage in "${stages[@]}"; do
  start=$SECONDS
  "stage_$stage" >"$logs/$stage.log" 2>&1
  case $stage:$? in
    *:0) conclude ok ;;
    compare:124 | compiled:124) conclude "cut short; run this stage alone, or with more MINUTES" ;;
    *:124 | *:137) failed=1 && conclude "OUT OF TIME" ;;
    *) failed=1 && conclude FAILED ;;
  esac
  if [[ $stage == build ]] && ((failed)); then break; fi
done
finish $failed
