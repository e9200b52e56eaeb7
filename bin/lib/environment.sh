# shellcheck shell=sh disable=SC2154
# Sourced by the scripts in bin/, which set `root`. It runs before every command, so it starts few processes.

serving=
fallback= # what will do if a GPU is needed and cannot be had
unset PYTHONDONTWRITEBYTECODE # start-up would be several times slower with no cached bytecode

# Under `serve`, a client on stdout is owed one error event. The message must need no JSON escapes.
refuse() {
  echo "tokend: $1" >&2
  [ -z "$serving" ] || printf '{"event":"error","id":null,"code":"unsupported","message":"%s"}\n' "$1"
  exit 2
}

find_python() {
  for python in ${TOKEND_PYTHON:+"$TOKEND_PYTHON"} python3 python3.13 python3.12 python3.11 python3.14 python; do
    if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' </dev/null >/dev/null 2>&1; then return; fi
    [ -z "${TOKEND_PYTHON-}" ] || refuse "TOKEND_PYTHON does not name a Python of version 3.11 or later"
  done
  refuse "Python 3.11 or later was not found; install it, or set TOKEND_PYTHON to its path"
}

exec_if_ready() {
  case $need in gpu) venv=$root/.venv-tokend/gpu ;; *) venv=$root/.venv-tokend/cpu ;; esac
  stamp=
  { read -r stamp <"$venv/ready.$need"; } 2>/dev/null || true
  for library in "$root"/kernels/cpu/_native.*; do
    if [ "$stamp" = "$signature" ] && [ -e "$library" ] && [ -x "$venv/bin/python" ]; then
      exec "$venv/bin/$program" "$@"
    fi
  done
}

# exec_in_environment NEED PROGRAM [ARGUMENT...]: NEED is one of those that set_up.py lists.
exec_in_environment() {
  need=$1 program=$2
  shift 2

  # Contents, not times: a copy or a checkout can move a file's time either way. Globs, as `find` would double the cost.
  sums=$(cd "$root" && exec cksum pyproject.toml requirements.lock setup.py bin/lib/set_up.py \
    kernels/cpu/native/*.[ch] kernels/cpu/native/*/*.[ch] 2>/dev/null) || true
  signature=$root
  for word in $sums; do signature="$signature $word"; done

  exec_if_ready "$@"
  occasion=
  if [ -n "$fallback" ]; then
    # A refusal stands until a restart, which a new card or driver needs, so that no command waits to hear it again.
    { read -r occasion </proc/sys/kernel/random/boot_id; } 2>/dev/null || true
    occasion="$occasion ${CUDA_VISIBLE_DEVICES-all} $signature"
    if { read -r stamp && read -r cause; } 2>/dev/null <"$root/.venv-tokend/no-gpu" && [ "$stamp" = "$occasion" ]; then
      export TOKEND_NO_GPU="$cause"
      need=$fallback fallback=
      exec_if_ready "$@"
    fi
  fi
  find_python
  exec "$python" -I "$root/bin/lib/set_up.py" "$need" "$fallback" "$occasion" "$signature" "$serving" "$program" "$@"
}
