"""Random shell scripts that use only bash's builtins and harmless tools, and `show` their words."""

import random

START = """A='a b' B=x/y/z.tar.gz E= N=3 M=-7 S=' p  q ' C=u,v,,w
L=(one 'two 2' '' four); Z=(); set -- first 'second arg' ''
f() { local A=$1; shift; show f "$A" $# "$@"; N=$((N + 1)); [ $# -gt 0 ] && return 2; }
function g { echo "g$1"; }
"""
VALUES = [
    "$A",
    "${B}",
    "$E",
    "$N",
    "$S",
    "$C",
    "$1",
    "$2",
    "$#",
    "$@",
    "$*",
    "${L[@]}",
    "${L[*]}",
    "${L[1]}",
    "${L[-1]}",
    "${L[N-1]}",
    "${#L[@]}",
    "${#A}",
    "${Z[@]}",
    "${!L[@]}",
    "${L[@]:1:2}",
    "${@:2}",
    "${B:2:3}",
    "${B:(-2)}",
    "${B#*/}",
    "${B##*/}",
    "${B%.*}",
    "${B%%.*}",
    "${B/y/-}",
    "${B//[xz]/_}",
    "${B//\\//.}",
    "${B/#x/w}",
    "${B/%gz/xz}",
    "${A^^}",
    "${A^}",
    "${B,,}",
    "${L[@]/o/0}",
    "${L[@]%e}",
    "${C//,}",
    "${Z[*]}",
    "${B:N}",
    "${A//?/<&>}",
]
PATTERNS = ["*", "a*", '"a b"', "''", "x/*|one", "[0-9]", "?", '"$A"', "*.gz", "'*'", "[!a]*", "$E"]
FILTERS = ["tr a-z A-Z", "cut -d/ -f2", "wc -w", "tr -d ' '", "tr ',' '\\n' | wc -l", "head -n 1", "cat"]


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def pick(self, *forms, depth):
        """Fills in one of the forms, whose <names> are methods. At depth 0, one of the first two."""
        parts = self.random.choice(forms if depth > 0 else forms[:2]).replace("»", "«").split("«")
        return "".join(getattr(self, part)(depth - 1) if at % 2 else part for at, part in enumerate(parts))

    def script(self):
        return START + "\n".join(self.statement(3) for _ in range(4)) + '\nshow "$A" "$E" $N "${L[@]}" "$@"\n'

    def value(self, _):
        return self.random.choice(VALUES)

    def pattern(self, _):
        return self.random.choice(PATTERNS)

    def filter(self, _):
        return self.random.choice(FILTERS)

    def digit(self, _):
        return self.random.choice(["0", "1", "2", "5", "17", "010", "0x1f", "N", "M", "$N", "${#L[@]}"])

    def sign(self, _):
        return self.random.choice(
            ["+", "-", "*", "+", "-", "*", "<", ">=", "==", "!=", "&&", "||", "&", "|", "^"]
        )

    def sum(self, depth):
        forms = "«sum» «sign» «sum»", "(«sum»)", "«sum» / 2", "«sum» % 3", "- «digit»", "!«digit»", "2 ** 3"
        return self.pick("«digit»", "«digit» «sign» «digit»", *forms, "«sum» ? «sum» : «sum»", depth=depth)

    def expansion(self, depth):
        defaults = "${E:-«expansion»}", "${U-«expansion» k}", '${A:+"«value»"}', '${E:="d e"}', "${E:+x}"
        outputs = "$(echo «text»)", "$(g «text»)", '$(dirname "$B")', '$(basename "$B" .gz)', "`echo $A`"
        more = '$(echo "«value»" | «filter»)', "$(«test» && echo y || echo n)", "$(printf '%s-%03d' k $N)"
        return self.pick("«value»", "«value»", "$((«sum»))", *defaults, *outputs, *more, depth=depth)

    def text(self, depth):
        """A word that is always one argument."""
        return self.pick(
            '"$A"', "k=1", '"$B"', '"$E"', "'$A \"'", '"${B%/*}:$((«sum»))"', "a\\ b", depth=depth
        )

    def word(self, depth):
        literals = "{a,b}c", "-{1..3}", "k={a:1}", "$'t\\tu'", '""', '"\\$ \\" \\k"', "x=['a','b']"
        forms = "«expansion»", '"«expansion»"', "«word»«word»", '"<«expansion» «expansion»>"', "«text»"
        return self.pick("«value»", '"«value»"', *forms, *forms, *literals, depth=depth)

    def test(self, depth):
        single = "[ -z «text» ]", "[ «text» = «text» ]", "test $N -lt $((«sum»))", '[ ! -n "$E" -o a = b ]'
        double = "[[ $A == a* && ! -z $E ]]", "[[ $B != *.gz || ( $N -ge 4 ) ]]", "[[ $B =~ ^(x|w)/[a-z]+ ]]"
        forms = "(( «sum» ))", "«test» && «test»", "«test» || «test»", '! [ "$E" ]', "f «word»", "[[ -v U ]]"
        return self.pick("true", "false", *single, *double, *forms, "{ «test»; }", depth=depth)

    def block(self, depth):
        return self.pick(
            "«statement»", "«statement»\n«statement»", "«statement»; «statement»", depth=depth + 1
        )

    def statement(self, depth):
        return self.pick(
            "show «word» «word»",
            'A="«expansion»"',
            "show «word» \\\n  «word» 2>&1",
            "E=«text» N=$((«sum»))",
            "A+=«text»",
            "L+=(«word» # more\n «word»)",
            "L[«digit» & 3]=«text»",
            "export E=«text»",
            'declare -A T=([k]=«text»); T[j]=2; show "${T[k]}" ${#T[@]}',
            "shift",
            "set -- «word» «word»",
            "((N++))",
            "unset 'L[1]'",
            "f «word» «word»; show $?",
            "E=t f «word»",
            'IFS=, read -r A E <<< "$C"',
            "IFS=/ read -ra Z <<< «text»",
            'IFS=,; show $C "${L[*]}"; unset IFS',
            "«test» && show «word» || E=no",
            "if «test»; then «block»; fi",
            "if «test»\nthen\n«block»\nelif «test»; then «block»\nelse\n«block»\nfi",
            "case «text» in\n «pattern») «block» ;;\n «pattern»)\n «block»\n ;;\n *) «block»\nesac",
            'for I in «word» «word»; do show "$I"; «test» && continue; «block»; done',
            "for ((J = 0; J < 2; J++)); do show $J «word»; «test» && break; done",
            'while [ $# -gt 1 ]; do show "$1"; shift; done',
            "( «block» )",
            "{ «block»; }",
            "eval 'show $A' \"\\$N\"",
            "show «word» | cat",
            depth=depth,
        )
