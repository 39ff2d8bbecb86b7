# Finds Apptainer or Singularity where a site has it only as a module, of Lmod or of Environment
# Modules. Modules are loaded in a shell of their own, so the launcher stays as it was.

# Sets _gl_program and _gl_runtime, and _gl_module_settings to shell that gives the program its
# module's variables. Fails if no module has it.
_gl_try_modules() {
    _gl_bash=$(command -v bash) || return 1
    # The second try reads the start-up files, where sites and users set up `module`.
    for _gl_option in --noprofile --login; do
        set -- "$_gl_bash" "$_gl_option" -c "$_gl_module_search"
        ! command -v timeout >/dev/null || set -- timeout -s KILL 120 "$@"
        _gl_found=$(HOME=${HOME:-$(echo ~)} "$@" 2>/dev/null </dev/null 3>&- 4>&- 8>&- 9<&-)
        case $_gl_found in
            *'#gpulane-found'*'#gpulane-end'*)
                _gl_found=${_gl_found#*'#gpulane-found'}
                eval "${_gl_found%'#gpulane-end'*}"
                _gl_runtime=${_gl_program##*/}
                return 0 ;;
            *'#gpulane-old '*)
                _gl_found=${_gl_found##*'#gpulane-old '}
                _gl_refusal="the module ${_gl_found%%"$_gl_newline"*} on $(uname -n) is too old"
                _gl_refusal="$_gl_refusal: Apptainer 1.1 or Singularity 3.10 is needed" ;;
        esac
    done
    return 1
}

# A bash script, which prints those settings between two marks.
# shellcheck disable=SC2016
_gl_module_search='
for file in "$MODULESHOME/init/bash" /etc/profile.d/*{lmod,modules}*.sh; do
    type module >/dev/null || { [ -r "$file" ] && . "$file" >/dev/null; }
done
type module >/dev/null || exit
set +eu
export LMOD_PAGER=none MODULES_PAGER=cat LMOD_COLORIZE=no MODULES_COLOR=never

quoted() { local mark=$(printf "\47"); printf %s "$mark${1//$mark/$mark\\$mark$mark}$mark"; }

# Arguments: the modules to load, of which the last should have the program.
try() (
    for name in $(compgen -e); do printf -v "before_$name" %s "${!name}"; done
    module unload "${!#}" >&2
    module load "$@" >&2
    program=$(type -P apptainer || type -P singularity) || exit
    help=$("$program" exec --help) || exit
    [[ $help == *--no-eval* ]] || { echo "#gpulane-old ${!#}"; exit 1; }
    for name in $(compgen -e); do
        before=before_$name
        case $name in
            APPTAINER* | SINGULARITY*) ;;
            _* | PWD | OLDPWD | *_VISIBLE_DEVICES) continue ;;
            *) [ "${!name}" != "${!before}" ] || continue ;;
        esac
        settings+="export $name=$(quoted "${!name}"); "
    done
    echo "#gpulane-found"
    echo "_gl_program=$(quoted "$program") _gl_module_settings=$(quoted "$settings")"
    echo "#gpulane-end"
)

# Prints the names that a subcommand lists: Apptainer before Singularity, and of each the default
# version before the others, newest first.
listed() {
    local all=$(module -t "$1" 2>&1 | sed "s/[ (<].*//; s,/$,,; /:$/d")
    for word in apptainer singularity; do
        names=$(grep -iE "(^|[^a-z])$word" <<<"$all")
        sed -n "s,/[0-9v][^/]*$,,p" <<<"$names" | sort
        sort -rV <<<"$names"
    done | awk "!seen[\$0]++"
}

for name in $(listed avail); do try "$name" && exit; done
# In a hierarchy, Lmod offers a module only after others, which it names.
[ -n "$LMOD_CMD" ] || exit
for name in $(listed spider); do
    first=$(module spider "$name" 2>&1 | sed -n "/You will need to load/,\$p" | grep -m1 "^      [^ ]")
    [ -z "$first" ] || ! try $first "$name" || exit
done
'
