#!/bin/sh
# Usage: install.sh [--uninstall] [PREFIX]
# Copies the Caravan package that this file is in to PREFIX (/usr/local), or removes it from there. If DESTDIR is
# set, the files go below it, as they would for `make install`. Keys and stored weights are never touched.
set -eu
umask 022

folders="lib/caravan share/doc/caravan"
files="bin/caravan share/man/man1/caravan.1 share/bash-completion/completions/caravan
    share/zsh/site-functions/_caravan share/fish/vendor_completions.d/caravan.fish"
system_unit=lib/systemd/system/caravan-worker@.service
user_unit=share/systemd/user/caravan-worker.service
launchd_unit=lib/caravan/caravan.worker.plist

fail() {
    printf 'caravan: %s\n' "$1" >&2
    exit 1
}

# Writes the service in $1 to $2, with the program's path changed by the sed script $3 to suit its syntax.
write_unit() {
    program=$(printf '%s\n' "$prefix/bin/caravan" | sed -e "$3" -e 's/[&|]/\\&/g')
    mkdir -p "$root/${2%/*}"
    sed -e "s|@CARAVAN@|$program|" -e "${4:-}" "$root/lib/caravan/services/$1" >"$root/$2"
}

install() {
    package=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd -P)
    [ -x "$package/lib/caravan/bin/caravan" ] || fail "$package is not a package of Caravan; run \`make install\`"
    case $prefix in
    *[:\;\"\'\\\$]* | *[[:cntrl:]]*) fail "the prefix cannot hold any of : ; \" ' \\ \$, which $prefix does" ;;
    esac
    if ! mkdir -p "$root/lib" "$root/bin" 2>/dev/null || [ ! -w "$root/lib" ] || [ ! -w "$root/bin" ]; then
        fail "cannot write in $root; use sudo, or a prefix such as ~/.local"
    fi
    [ "$(cd "$root" && pwd -P)" != "$package" ] || fail "$root is the package itself; name another prefix"
    # What was installed before goes only once the copy is whole.
    for name in $folders $files; do
        mkdir -p "$root/${name%/*}"
        rm -rf "$root/$name.new"
        cp -RP "$package/$name" "$root/$name.new" || { rm -rf "$root/$name.new" && exit 1; }
        [ -h "$root/$name.new" ] || chmod -R go+rX "$root/$name.new"
        rm -rf "${root:?}/$name"
        mv "$root/$name.new" "$root/$name"
    done
    write_unit caravan.worker.plist $launchd_unit 's/&/\&amp;/g; s/</\&lt;/g'
    if [ "$(uname)" = Linux ]; then
        write_unit caravan-worker.service $system_unit 's/%/%%/g'
        write_unit caravan-worker.service $user_unit 's/%/%%/g' \
            "/^User=/d; /this user's/d; /network-online/d; s/multi-user/default/"
    fi
    printf 'installed %s\n' "$root/bin/caravan"
    [ -n "${DESTDIR:-}" ] || [ "$(command -v caravan)" = "$prefix/bin/caravan" ] ||
        printf 'to run it by name, put %s first on the PATH\n' "$prefix/bin"
}

uninstall() {
    [ -d "$root/lib/caravan" ] || fail "Caravan is not installed in $root; name the prefix that it was given"
    for name in $files $system_unit $user_unit $folders; do
        rm -rf "${root:?}/$name"
    done
    printf 'removed Caravan from %s\n' "$root"
}

action=install
if [ "${1:-}" = --uninstall ]; then
    action=uninstall
    shift
fi
prefix=${1-/usr/local}
case $#:$prefix in
1:-h | 1:--help) sed -n '2,4s/^# //p' "$0" && exit ;;
[01]:/*) ;;
1:[!-]*) prefix=$PWD/$prefix ;;
*) fail "usage: install.sh [--uninstall] [PREFIX]" ;;
esac
prefix=${prefix%/}
root=${DESTDIR:-}$prefix
root=${root:-/.}
$action
