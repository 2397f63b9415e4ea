# Doxygen's input filter. Of `detail` it keeps only the bases that give public classes their members,
# and blanks the rest, so that line numbers stay right.

function flush_held(keep, i) {
  for (i = 1; i <= held; i++) print(keep ? lines[i] : "")
  held = 0
}

# Doxygen would print a base's default template arguments, and not the ones that it is given.
/^class .* : public [A-Za-z:]+<.*> [{]/ {
  match($0, / : public [A-Za-z:]+/)
  $0 = substr($0, 1, RSTART + RLENGTH - 1) " {"
}

/^namespace.*detail/ { in_detail = 1; print; next }
/^}.*namespace.*detail/ { flush_held(0); in_detail = 0 }
!in_detail { print; next }

/^class (NormReducer|OwnState|WeightCopy|RowOptimizer) / { in_base = 1 }
{ lines[++held] = $0 }
in_base { flush_held(1); in_base = !/^};/ }
/^$/ { flush_held(0) }
