#!/bin/bash
# Builds the Windows installer and tests it under Debian 13's Wine 10, in a chroot. Run it as root.
#
#   packaging/wine.sh [STAGE...] [-- ARGUMENT...]
#
# With no stage named, it runs all but the last:
#   build      the installer, into dist/
#   root       the chroot
#   prefix     an empty Windows, with stand-ins for what Wine lacks
#   install    runs the installer, unattended
#   cli        trains and exports with whetstone.cmd
#   window     opens the window as the Start menu does, and takes its picture
#   tests      runs this checkout's tests in the installed environment; the arguments go to pytest
#   uninstall  runs the uninstaller, unattended
#   run        gives the arguments to wine
#
# WINE_WORK     holds the chroot, and logs and pictures in out/ (build/wine)
# WINE_NAME     which of the chroot's prefixes to use (windows)
# WINE_DISPLAY  the X display (:72). One that is there already is used, and its programs are left running.
# WINE_SOURCE   the folder on C: that the checkout is copied to (source)
# WINE_WORKERS  how many tests run at once (one to a core)
# WINE_TOOLS    a folder of Windows programs for the tests' PATH, such as llama.cpp's and Ollama
# SSL_CERT_FILE, PIP_INDEX_URL, HF_ENDPOINT and HF_HUB_DISABLE_XET are passed on.
#
# Besides what build.py needs:
#   apt install mmdebstrap debian-archive-keyring binutils-mingw-w64-x86-64 xvfb xdotool imagemagick rsync
set -euo pipefail

# The mounts are in a namespace of their own, so they end with the script.
[ -n "${WINE_UNSHARED:-}" ] || WINE_UNSHARED=1 exec unshare --mount bash "$0" "$@"

checkout=$(realpath "$(dirname "$0")/..")
work=$(realpath -m "${WINE_WORK:-$checkout/build/wine}")
name=${WINE_NAME:-windows}
root=$work/root
out=$work/out/$name
prefix=/home/tester/$name
drive=$root$prefix/drive_c
uid=1500
user='Zoë 李' # A space, a letter in code page 1252, and one outside it.
home=$drive/users/$user
app=$home/AppData/Local/Programs/Whetstone
export DISPLAY=${WINE_DISPLAY:-:72}

windows_path() { echo "C:${1#"$drive"}" | tr / '\\'; }
newest() { echo "$1/$(ls -t "$1" | sed -n 1p)"; }
hand_over() { chown -R $uid:$uid "$@"; }

inside() {
  local settings=(
    HOME=/home/tester USER="$user" LANG=C.UTF-8 PATH=/usr/bin:/bin DISPLAY="$DISPLAY"
    WINEPREFIX="$prefix" WINEDEBUG=-all
    # Nothing here needs these, and through mountmgr each look at a file takes five times as long.
    WINEDLLOVERRIDES='mscoree,mshtml,winemenubuilder.exe,mountmgr.sys='
    KMP_AFFINITY=disabled # torch's OpenMP aborts on Wine's GetNumaNodeProcessorMaskEx.
    SSL_CERT_FILE='C:\certificates.crt'
  )
  for variable in PIP_INDEX_URL HF_ENDPOINT HF_HUB_DISABLE_XET OMP_NUM_THREADS; do
    [ -z "${!variable:-}" ] || settings+=("$variable=${!variable}")
  done
  chroot --userspec=$uid:$uid "$root" env -i -C "${cwd:-$prefix/drive_c}" "${settings[@]}" "$@"
}

# Windows programs get pipes: Python cannot use the caller's own files.
piped() { : | inside "$@" 2>&1 | cat; }
wine() { piped wine "$@"; }

# Runs one line of cmd's, whose quotes Wine would otherwise escape.
batch() {
  printf '@%s\r\n' 'set "APP=%LOCALAPPDATA%\Programs\Whetstone"' "$1" >"$drive/line.cmd"
  wine cmd /c 'C:\line.cmd'
}

boot() {
  [ -z "${booted:-}" ] || return 0
  booted=1
  mount --rbind /dev "$root/dev"
  mount --rbind /sys "$root/sys"
  mount -t proc proc "$root/proc"
  install -d -o $uid -g $uid "$root$prefix" "$drive"
  if ! xdotool getdisplaygeometry &>/dev/null; then
    Xvfb "$DISPLAY" -screen 0 1440x900x24 -nolisten tcp -noreset 2>"$out/xvfb.log" &
    trap "inside wineserver --kill || true; kill $!" EXIT # --kill ends this prefix's programs only.
    timeout 60 sh -c 'until xdotool getdisplaygeometry; do sleep 0.2; done' &>/dev/null
  fi
  # Wine's services start here, where they hold no pipe open.
  if inside wineserver --persistent &>/dev/null; then
    inside wine wineboot </dev/null &>"$out/wineboot.log"
  fi
}

stage_build() {
  "$checkout/.venv/bin/python" "$checkout/packaging/build.py" windows
}

stage_root() {
  local packages=(
    wine wine64 ca-certificates libgnutls30t64 fonts-liberation fonts-dejavu-core
    libgl1 libegl1 libxrender1 libxi6 libxcursor1 libxrandr2 libxcomposite1 libxfixes3 libxinerama1
  )
  [ ! -e "$root/home/tester" ] || return 0
  mmdebstrap --variant=apt --include="${packages[*]}" trixie "$root" &>"$out/root.log"
  cp /etc/resolv.conf /etc/hosts "$root/etc"
  echo "tester:x:$uid:$uid::/home/tester:/bin/sh" >>"$root/etc/passwd"
  install -d -o $uid -g $uid "$root/home/tester"
}

# Each stand-in is a part of Windows 10. None of them changes Whetstone.
stage_prefix() {
  local system=$drive/windows/system32 made=$work/stand-ins mingw=x86_64-w64-mingw32 icu version library
  mkdir -p "$made"
  micromamba create --yes --quiet --download-only --root-prefix "$work/conda" --prefix "$work/conda/unused" \
    --platform win-64 --override-channels --channel conda-forge icu ucrt
  rm -f "$system"/{ucrtbase,mscms}.dll

  # Wine's C runtime lacks functions that numpy calls.
  cp "$(find "$work/conda" -name ucrtbase.dll -print -quit)" "$system"

  # Qt imports Windows' own ICU, whose names carry no version. They are forwarded to conda-forge's.
  icu=$(find "$work/conda" -name 'icuuc[0-9]*.dll' -print -quit)
  version=$(basename "$icu" | tr -dc 0-9)
  cp "$icu" "$(dirname "$icu")/icudt$version.dll" "$system"
  {
    echo EXPORTS
    $mingw-objdump -p "$icu" | sed -nE "s/^\s*\[ *[0-9]+\].* (u\w+)_$version\$/\1 = icuuc$version.\1_$version/p"
  } >"$made/icuuc.def"

  # Qt asks for the screen's colour profile, and Wine's WcsCreateIccProfile aborts. This one has none.
  {
    echo EXPORTS
    printf '%s = none\n' OpenColorProfileW CloseColorProfile GetColorProfileFromHandle WcsCreateIccProfile
  } >"$made/mscms.def"

  printf '.globl none\nnone: xor %%eax,%%eax\nret\n' | $mingw-as -o "$made/none.o"
  for library in icuuc mscms; do
    $mingw-ld --shared -e 0 -o "$system/$library.dll" "$made/none.o" "$made/$library.def"
  done

  {
    cat <<'END'
REGEDIT4
[HKEY_CURRENT_USER\Software\Wine\WineDbg]
"ShowCrashDialog"=dword:00000000
[HKEY_CURRENT_USER\Software\Wine\AppDefaults\python.exe\DllOverrides]
"ucrtbase"="native,builtin"
[HKEY_CURRENT_USER\Software\Wine\AppDefaults\pythonw.exe\DllOverrides]
"ucrtbase"="native,builtin"
[HKEY_CURRENT_USER\Software\Wine\DllOverrides]
"mscms"="native"
END
    # A new Windows has no Visual C++ runtime, so Wine's is taken away.
    for library in msvcp140{,_1,_2,_atomic_wait,_codecvt_ids} vcomp140 vcruntime140{,_1} concrt140; do
      rm -f "$system/$library.dll"
      echo "\"$library\"=\"native\""
    done
  } >"$drive/stand-ins.reg"
  wine regedit /S 'C:\stand-ins.reg'
  cp "${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}" "$drive/certificates.crt"
}

stage_install() {
  local log=$home/AppData/Local/whetstone/setup.log
  cp "$checkout"/dist/*-windows-x86_64.exe "$drive/installer.exe"
  wine 'C:\installer.exe' /S /TORCH=cpu || { cat "$log"; false; }
  cp "$log" "$out"
}

stage_cli() {
  rm -rf "$home/work"
  mkdir "$home/work"
  cp "$checkout/resources/samples/sft.jsonl" "$home/work"
  cat >"$home/work/run.toml" <<END
model = "new:tiny"
output_dir = "run"
data.path = "sft.jsonl"
tuning.kind = "full"
training = { max_steps = 4, batch_size = 2 }
evaluation = { verdict = false, samples = 0 }
END
  hand_over "$home/work"
  batch '"%APP%\whetstone.cmd" train "%USERPROFILE%\work\run.toml"'
  batch '"%APP%\whetstone.cmd" export "%USERPROFILE%\work\run" --format gguf --out "%USERPROFILE%\work\export"'
  ls "$home"/work/export/*.gguf
}

stage_window() {
  local release
  release=$(windows_path "$(newest "$app/releases")")
  test -s "$home/AppData/Roaming/Microsoft/Windows/Start Menu/Programs/Whetstone.lnk"
  # The shortcut's command. Wine's shortcuts lose the letters that are outside the code page.
  inside wine "$release\\runtime\\pythonw.exe" -E -s "$release\\start.py" --dir "$(windows_path "$app")" --launch \
    </dev/null &>"$out/window.log"
  timeout 180 xdotool search --sync --onlyvisible --name '^Whetstone$' >/dev/null
  sleep 10
  import -window root "$out/window.png"
  wine taskkill /F /IM python.exe # in this prefix only
}

stage_tests() {
  local source=$drive/${WINE_SOURCE:-source} environment python settings
  environment=$(newest "$app/envs")
  python=$(windows_path "$environment/Scripts/python.exe")
  # Files that have not changed keep their bytecode.
  rsync --archive --delete --chown $uid:$uid --exclude .git --exclude-from "$checkout/.gitignore" "$checkout/" "$source"
  local cwd=${source#"$root"}
  piped ${PIP_INDEX_URL:+UV_INDEX_URL="$PIP_INDEX_URL"} wine "$(windows_path "$(newest "$app/releases")/uv.exe")" \
    pip install --quiet --python "$python" -c constraints.txt -r pyproject.toml --extra dev

  settings=(PYTHONPATH="$(windows_path "$source")")
  if [ -n "${WINE_TOOLS:-}" ]; then
    rsync --archive --delete "$WINE_TOOLS/" "$drive/tools"
    settings+=(WINEPATH='C:\tools')
  fi
  # With -n, xdist sends its workers a path that they read in the code page. Naming their Python avoids that.
  local workers=(--dist load --tx "${WINE_WORKERS:-$(getconf _NPROCESSORS_ONLN)}*popen//python='$python'")
  # -rsfE ends the log with each skip's reason, and the failures.
  piped "${settings[@]}" wine "$python" -m pytest "${workers[@]}" --verbose -rsfE "${arguments[@]}" |
    tee "$out/tests-$(date +%F-%H%M%S).log"
}

stage_uninstall() {
  batch '"%APP%\Uninstall.exe" /S _?=%APP%' # With _?= it runs in place, and can be waited for.
  test ! -e "$app/envs" -a ! -e "$app/releases" -a ! -e "$app/cache"
}

stage_run() {
  wine "${arguments[@]}"
}

stages=()
while [ $# -gt 0 ] && [ "$1" != -- ]; do
  declare -F "stage_$1" >/dev/null || { sed -n '2,/^set /s/^# \?//p' "$0"; exit 2; }
  stages+=("$1")
  shift
done
arguments=("${@:2}")
[ ${#stages[@]} -gt 0 ] || stages=(build root prefix install cli window tests uninstall)

mkdir -p "$out"
for stage in "${stages[@]}"; do
  began=$SECONDS
  [[ $stage = build || $stage = root ]] || boot
  "stage_$stage"
  echo "== $stage: $((SECONDS - began)) s"
done
