/* One episode of test vectors from Python. Link it with ${name}.c: the program returns 0 if all agree,
   and else the number of the first step that does not. */
#include "${name}.h"

#include <math.h>

$tried
$expected
$scales

int main(void)
{
    static ${name}_state state;
    float action[${NAME}_ACTION_SIZE];
    ${name}_reset(&state);
    for (int step = 0; step < $steps; step++) {
        if (${name}_act(&state, observations + step * ${NAME}_OBSERVATION_SIZE, action)) return step + 1;
        for (int i = 0; i < ${NAME}_ACTION_SIZE; i++)
            if (fabsf(action[i] - actions[step * ${NAME}_ACTION_SIZE + i]) > 1e-4f * scales[i]) return step + 1;
    }
    return 0;
}
