/* Wait groups. */
#pragma once

/* Marks the parent's tasks as lost, since they will never finish in the child. */
void groups_reset_in_child(void);
